"""A short run with large updates, and the comparison of what the engine generated with stock transformers."""

import json
import random
import statistics
from collections import defaultdict
from pathlib import Path

import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM

from framework.errors import UserError
from framework.testing import train
from tests import reference

RECORDING = Path(__file__).with_name("recording.py")
GROUP, STOPS = 4, (1, 9)
# The longer ones fill a block of the prefix cache, which has 128 tokens.
ROWS = [{"prompt_ids": random.Random(n).choices(range(10, 44), k=n)} for n in (150, 270, 7, 131)]
MIXTURE = {"head_dim": 32, "num_hidden_layers": 3, "mlp_only_layers": [1], "moe_intermediate_size": 32}
MIXTURE |= {"num_experts": 4, "num_experts_per_tok": 2}


class Unanimous:
    """Ranks that must all raise the same UserError if one does, and that stay up afterwards."""

    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, function, *arguments):
        errors = self.ranks.run(error_of, function, *arguments)
        assert len(set(errors)) == 1, errors
        if errors[0] is not None:
            raise UserError(errors[0])


def error_of(function, *arguments):
    try:
        function(*arguments)
    except UserError as error:
        return str(error)


def run(ranks, model, folder, backend, overrides="", steps=2, temperature=0.7):
    """Each step, and an evaluation before and after, generates for the same prompts."""
    kind = "vllm_server" if backend in ("Server", "Struck") else "vllm"
    settings = (
        f"algo=grpo algo.num_generations={GROUP} optim.lr=0.3 train.steps={steps} data.eval_path={folder}/rows.jsonl "
        f"generation={kind} generation.name='{RECORDING}:{backend}' generation.temperature={temperature} {overrides}"
    )
    return train(Unanimous(ranks), model, ROWS, folder, *settings.split())


def generated(folder):
    """The requests of each call, from all ranks."""
    lines = [json.loads(line) for file in sorted(folder.glob("*.record")) for line in file.read_text().splitlines()]
    return [[line for line in lines if line["call"] == call] for call in sorted({line["call"] for line in lines})]


def written(folder, kind):
    """What the back end of rank 0 has written."""
    return [json.loads(line) for line in (folder / f"0.{kind}").read_text().splitlines()]


def largest_gap(stock, requests, temperature):
    with torch.no_grad():
        return max(
            float((reference.score(stock, request["prompt"], ids, temperature).logp - torch.tensor(logps)).abs().max())
            for request in requests
            for ids, logps, _ in request["samples"]
        )


def loaded(model, saved):
    if (saved / "adapter_config.json").exists():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), saved)
    return AutoModelForCausalLM.from_pretrained(saved)


def temperature_of(folder):
    return yaml.safe_load((folder / "run" / "config.yaml").read_text())["generation"]["temperature"]


def assert_rollouts_follow_the_policy(update, model, folder):
    trained, temperature = loaded(model, folder / "run" / "final"), temperature_of(folder)
    last = generated(folder)[-1]
    new = largest_gap(trained, last, temperature)
    old = largest_gap(AutoModelForCausalLM.from_pretrained(model), last, temperature)
    print(f"largest gap to the trained weights {new:.2g}, to the initial ones {old:.2g}")
    assert new < 1e-3
    assert old > 0.5
    for metrics in update.metrics:
        assert 0 < metrics["sampling/sampling_logp_difference/mean"] < 1e-3


@torch.no_grad()
def assert_routing_is_stock(stock, requests):
    """Each token but a sample's last has the experts that transformers' own routers choose."""
    for request in requests:
        for (ids, *_), routing in zip(request["samples"], request["routing"], strict=True):
            output = stock(torch.tensor([request["prompt"] + ids]), output_router_logits=True)
            logits, routing = torch.stack(output.router_logits, 1)[:-1], torch.tensor(routing)
            chosen = logits.gather(2, routing[:-1] - 1).sort(descending=True).values
            torch.testing.assert_close(chosen, logits.topk(routing.shape[2]).values, atol=1e-4, rtol=0)  # ties are free
            assert not routing[-1].any()


def lines(folder, name):
    return [json.loads(line) for line in (folder / "run" / f"{name}.jsonl").read_text().splitlines()]


def assert_samples_are_from_their_policy_step(model, folder):
    """Each trained sample has the log-probs of the weights that its line names, and not those of a step beside them.

    The run must have had `checkpoint.export_every=1`.
    """
    exports = sorted((folder / "run" / "exports").glob("step-*"))
    weights = [loaded(model, saved) for saved in (model, *exports)]
    drawn = defaultdict(list)  # a short sample may come up in several steps
    for request in (request for call in generated(folder) for request in call):
        for sample in request["samples"]:
            drawn[tuple(request["prompt"]), tuple(sample[0])].append(request | {"samples": [sample]})

    gaps, temperature = defaultdict(list), temperature_of(folder)
    for line in lines(folder, "rollouts"):
        step = line["policy_step"]
        for other in {max(step - 1, 0), step, min(step + 1, len(exports))}:
            for turn in turns(line):
                gaps[step, other].append(min(largest_gap(weights[other], [one], temperature) for one in drawn[turn]))
    own = max(max(found) for (step, other), found in gaps.items() if step == other)
    beside = min(statistics.median(found) for (step, other), found in gaps.items() if step != other)
    print(f"largest gap to the named weights {own:.2g}; least median gap to those beside them {beside:.2g}")
    assert own < 1e-3
    assert beside > 0.05


def turns(line):
    """The prompt and the sampled tokens of each call in a line of rollouts.jsonl."""
    if "sequences" not in line:
        return [(tuple(line["prompt_ids"]), tuple(line["completion_ids"]))]
    return [(tuple(s["ids"][:a]), tuple(s["ids"][a:b])) for s in line["sequences"] for a, b in s["trained"]]


def assert_groups_are_drawn_once_and_differ(folder):
    calls = generated(folder)
    for requests in calls:
        assert sorted(request["prompt"] for request in requests) == sorted(row["prompt_ids"] for row in ROWS)
        assert {request["rank"] for request in requests} == {0, 1}
    # The first two have the same weights and prompts. Short samples can be equal by chance.
    samples = [(ids, finished) for call in calls[:2] for request in call for ids, _, finished in request["samples"]]
    long = [tuple(ids) for ids, _ in samples if len(ids) > 5]
    assert len(set(long)) == len(long) > 10
    assert any(ids[-1] == STOPS[1] for ids, _ in samples)
    for ids, finished in samples:
        assert finished == (ids[-1] in STOPS)
        assert not set(ids[:-1]) & set(STOPS)
