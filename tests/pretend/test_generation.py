"""Generation's back ends and the reward model, on the pretended device."""

import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework.cli.compose import compose
from framework.config.model import ModelConfig
from framework.online.checks import start_generator
from framework.online.generation import Request, Sampling
from framework.online.local.generator import LocalGenerator
from framework.testing.tiny import tiny_model, tiny_tokenizer
from framework_plugins.rewards.model import RewardModel
from tests import reference
from tests.model import families
from tests.model.policies import plain_policy
from tests.model.test_local_episodes import new_tokens, talk
from tests.model.test_local_generation import assert_stock
from tests.pretend import vllm_stand_in
from tests.runs import Run

ONLINE = "algo=grpo", "algo.num_generations=3", "train.steps=2", "train.batch_size=2", "checkpoint.at_end=false"


def gaps(run):
    """Each step's mean difference between the generator's log-probs and the trainer's."""
    return [line["sampling/sampling_logp_difference/mean"] for line in run.lines()]


@pytest.mark.slow
def test_local_decoding_in_bfloat16_has_the_trainers_log_probs(watched, tmp_path):
    run = Run(families.build("qwen3_next", tmp_path / "model"), tmp_path / "run", ONLINE)
    run.train(watched(1))
    assert max(gaps(run)) < 0.03


@pytest.mark.slow
def test_local_decoding_selects_keys_without_waiting_for_the_host(watched, tmp_path):
    """In float32, since rounding would select other keys of so few."""
    run = Run(families.build("qwen4_text", tmp_path / "model"), tmp_path / "run", (*ONLINE, "model.dtype=float32"))
    run.train(watched(1))
    assert max(gaps(run)) < 1e-5


class Launches(TorchDispatchMode):
    """Counts the operators that are not views."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view and operator is not torch.ops.aten._unsafe_view.default
        return operator(*args, **kwargs or {})


def on_the_device(model, dtype="bfloat16"):
    return LocalGenerator(plain_policy(ModelConfig(path=str(model), dtype=dtype), "cuda"), 100)


def two_groups(generator, tokens):
    requests = [Request(np.arange(4, end, dtype=np.int32), (1, 2, 3)) for end in (12, 15)]
    generator.generate(requests, Sampling(tokens, 1.0, 1.0, ()))


def launches_of_a_token(model):
    generator, counts = on_the_device(model), []
    for tokens in (4, 5):
        with Launches() as launches:
            two_groups(generator, tokens)
        counts.append(launches.count)
    return counts[1] - counts[0]


@pytest.mark.slow
def test_local_decoding_launches_at_most_55_operators_a_layer(pretended, tmp_path):
    models = [tiny_model(tmp_path / str(layers), num_hidden_layers=layers) for layers in (2, 3)]
    two, three = (pretended(1).observe(launches_of_a_token, model)[0].result for model in models)
    assert 30 < three - two <= 55


def decode(model, tokens):
    two_groups(on_the_device(model), tokens)


@pytest.mark.slow
def test_local_decoding_waits_for_the_device_once_in_eight_tokens(pretended, llama):
    few, many = (len(pretended(1).observe(decode, llama, tokens)[0].waits) for tokens in (8, 48))
    assert many - few == 5


def talk_on_the_device(model):
    generator, prefills = on_the_device(model, "float32"), []
    generator.policy.module.register_forward_hook(
        lambda _, inputs, out: prefills.append(inputs[0].shape[1] * (not len(out)))
    )
    return talk(generator, turns=3), sum(prefills)


@pytest.mark.slow
def test_a_sample_that_ends_between_two_waits_leaves_its_episode_the_right_recurrent_state(pretended, tmp_path):
    model = families.build("qwen3_5_text", tmp_path)
    calls, prefilled = pretended(1).observe(talk_on_the_device, model)[0].result
    assert prefilled == new_tokens(turns=3)
    assert {len(sample.ids) % 8 for _, sample in calls} > {1, 2, 3}
    stock = reference.load(model)
    for prompt, sample in calls:
        assert_stock(stock, prompt, sample)


def with_stand_in(url, function, *arguments):
    with vllm_stand_in.importable(url):
        return function(*arguments)


def beside_vllm(ranks, url=None):
    return mock.Mock(run=lambda *call: ranks.run(with_stand_in, url, *call))


@pytest.mark.slow
def test_an_engine_in_the_rank_gets_each_steps_weights(watched, llama, tmp_path):
    count, layout = 1, "generation=vllm zero=stage3 peft=lora"
    run = Run(llama, tmp_path / "run", (*ONLINE, "model.dtype=float32", *layout.split()))
    run.train(beside_vllm(watched(count)))
    assert max(gaps(run)) < 1e-4


@pytest.mark.slow
def test_an_engine_that_only_evaluates_has_the_weights_of_each_evaluation(watched, llama, tmp_path):
    """The stand-in loses its weights in sleep, and fails if it is stepped then. Each set has to wake it again."""
    (rows := tmp_path / "prompts.jsonl").write_text('{"prompt_ids": [5, 6]}')
    sets = [word for n in "ab" for word in (f"data.eval_path.{n}='{rows}'", f"eval.sets.{n}.rewards=[length]")]
    settings = "algo=sft", "train.steps=1", "optim.lr=0.1", "schedule.warmup=0", "model.dtype=float32"
    run = Run(llama, tmp_path / "run", (*settings, *sets, "eval.max_new_tokens=8", "checkpoint.at_end=false"))
    run.train(beside_vllm(watched(1)))
    first, same, later, last = (line["completion_ids"] for line in run.lines("eval_rollouts.jsonl"))
    assert first == same != later == last
    assert "generation: vllm" in (run.folder / "logs/rank-0.log").read_text()


def choices(cases):
    found = []
    for model, installed, longest, *overrides in cases:
        config, notes = compose(["algo=grpo", f"model.path='{model}'", *overrides]), []
        with vllm_stand_in.importable() if installed else mock.patch.dict(sys.modules, vllm=None):
            generator = start_generator(config, plain_policy(config.model, "cuda"), longest, notes.append)
        found.append(f"{type(generator).__name__} {''.join(notes)}")
    return found


@pytest.mark.slow
def test_auto_takes_vllm_on_a_gpu_or_says_why_not(pretended, llama, tmp_path):
    cases = {
        (llama, True, 10**9): "LocalGenerator .*would not hold one sequence",
        (llama, True, 50): "VllmEngine generation: vllm",
        (llama, True, 50, "generation=local"): "LocalGenerator $",
        (llama, False, 50): "LocalGenerator .*no CUDA graphs.*not installed; run .*vllm",
        (llama, True, 50, "generation.max_batch_tokens=99"): "LocalGenerator .*generation.max_batch_tokens is set",
        (tiny_model(tmp_path, "qwen2"), True, 50): "LocalGenerator .*it has no Qwen2ForCausalLM",
    }
    for found, expected in zip(pretended(1).observe(choices, list(cases))[0].result, cases.values(), strict=True):
        assert re.match(expected, found, re.DOTALL), found


@pytest.mark.slow
def test_a_server_gets_each_steps_weights(watched, llama, tmp_path):
    """On a GPU, `generation.sync=auto` takes NCCL."""
    count, layout, route = 2, "zero=stage3 zero.offload_optimizer=true zero.offload_params=true", "update_weights"
    with vllm_stand_in.serving(llama) as (url, asked):
        server = "generation=vllm_server", f"generation.url='{url}'", "generation.retries=0"
        run = Run(llama, tmp_path / "run", (*ONLINE, *server, "model.dtype=float32", *layout.split()))
        run.train(beside_vllm(watched(count), url))
    assert route in asked
    assert max(gaps(run)) < 1e-4


def score(folder, offload, prompts, completions):
    reward = RewardModel(folder, offload=offload)
    return reward(prompts, completions), torch.cuda.memory_allocated()


@pytest.mark.slow
def test_a_reward_model_scores_on_each_ranks_own_device(pretended, llama, tmp_path):
    offload = True
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(llama, num_labels=1)).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    texts = ["a b", "a longer prompt"], [" c", " d"]
    ids = [tiny_tokenizer()(prompt + completion)["input_ids"] for prompt, completion in zip(*texts, strict=True)]
    expected = [model(torch.tensor([row])).logits.item() for row in ids]
    for rank in pretended(2).observe(score, str(tmp_path), offload, *texts):
        scores, held = rank.result
        assert scores == pytest.approx(expected, abs=0.03)
        assert rank.peak_bytes > 2 * model.num_parameters()
        assert held == 0
