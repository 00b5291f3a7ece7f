"""Runs a case on real ranks, and compares its metrics and its update with those of `tests/reference.py`."""

import copy
import json
import math
import os
import random
import re
import shutil
import signal
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from framework.cli.compose import compose
from framework.errors import RankError
from framework.testing import Update, assert_close, tiny_model
from framework.testing.parity import comparing_collectives, update_of
from framework_plugins.optimizers import AdamW8bit
from tests import reference
from tests.drawn import additions, critics, grammars, routing, sources, streams, teaching
from tests.drawn.dimensions import BY_AGENT, OFFLINE, SEEING, SHRUNK, count_of_ranks, words_of
from tests.drawn.drawing import in_another_layout
from tests.drawn.pictures import with_pictures, with_shots, with_shots_shown
from tests.drawn.script import take_steps
from tests.model import families
from tests.runs import on_rank, signal_last_rank
from tests.vision_models import tiny_vision_model

ALWAYS = "sampler=sequential schedule=constant checkpoint.at_end=false run.dir='{run}' train.seed={seed} optim.lr={lr}"
_BALANCING = 0.7
_TEMPERATURE = 0.8
_IN_TOWER = re.compile(r".*(vis(ual|ion)|connector|projector).*")
_KINDS = dict.fromkeys(("sft", "emphasised", "sft_with_prompts", "distill_offline", "owning"), "completions") | {
    "kto": "labelled"
}
# What PEFT takes for a linear layer, and cannot adapt.
_NOT_ADAPTED = {"falcon_h1": ["out_proj"], "nemotron_h": ["out_proj"]}
# Muon's polynomial multiplies the rounding in a gradient's smallest singular values by several hundred.
_TOLERANCES = {"muon": 1e-3, "adamw_8bit": AdamW8bit.layout_tolerance, "bfloat16": 0.2}


class Judge:
    """Judges cases one after another, on ranks that stay up and models that are built once."""

    def __init__(self, ranks, models):
        """`ranks(n)` gives n ranks, and `models` is a folder."""
        self._ranks, self._models = ranks, models

    def check(self, case, folder):
        """Raises unless the case's run is the reference's."""
        rows, offline, sees = _rows(case), case["objective"] in OFFLINE, case["family"] in SEEING
        model = self._model(case["family"], case["objective"] == "reward")
        teacher = self._model(f"{case['family']}+teacher" if sees else "teacher")
        rows = with_pictures(rows, model, folder, random.Random(case["seed"])) if sees else rows
        looks = sees and case["rollouts"] == "episodes"
        rows = with_shots(rows, folder) if looks else rows
        held_out = rows[2:4]
        for name, own in (("rows", rows), ("held_out", held_out)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
        sources.write(rows, folder / "rows.jsonl")
        additions.write_pairs(folder / "rows.jsonl.pairs.jsonl")
        stock, follower = critics.with_own_modules(_stock(case, model), case["objective"], int(case["seed"])), None
        if case["following"] != "fixed":
            in_a_round = case["caller"] == "loop" and case["rollouts"] in ("two_passes", "two_steps", *BY_AGENT)
            held = in_a_round and case["objective"] != "distill"
            follower = teaching.Following(stock, *teaching.SYNCS[case["following"]], held)
        loss = _loss(case, lambda: follower.model if follower else reference.load(teacher))
        lr = _learning_rate(case, stock, loss, rows[:4])
        names = {"model": model, "teacher": teacher, "run": folder / "run", "seed": case["seed"], "lr": lr}
        names |= {name: folder / f"{name}.jsonl" for name in ("rows", "held_out")} | {"critic_lr": lr / 2}
        with mock.patch.dict(os.environ, LONGREIN_CACHE=str(folder / "cache")):
            self._train(case, names) if case["caller"] == "loop" else self._script(case, names, rows, held_out)

        adapted = "lora" in case["adapter"]
        merged = adapted and (case["adapter"] == "lora_merged" or case["objective"] == "reward")
        actual, start = update_of(model, folder / "run"), _adapter_weights(stock) if adapted and not merged else {}
        batches = [rows[:4], rows[4:]] if offline else _samples(case, folder / "run", rows)
        batches = [[with_shots_shown(line, model) for line in batch] for batch in batches] if looks else batches
        batches = [list(map(grammars.with_choices, own)) for own in batches] if case["output"] != "free" else batches
        frozen = follower.model if follower and not case["objective"].startswith("distill") else None
        frozen = reference.load(teacher) if case["reference"] == "another" else frozen
        if case["routing"] == "replayed":  # the reference routes for itself
            frozen, stock = frozen or copy.deepcopy(stock), routing.skew(stock)
        optimizer = _optimizer(case, stock, lr)
        if case["critic"] == "own":
            critics.give_own_rate(optimizer, stock, names["critic_lr"])
        expected = reference.train(
            stock,
            loss,
            batches[: len(actual.metrics)] if case["dtype"] == "bfloat16" else batches,
            generates={1, 2} if case["rollouts"] in ("fresh", "lagged") else {1},
            eval_rows=held_out if offline and case["evaluation"] != "off" else None,
            reference=frozen,
            optimizer=optimizer,
            max_grad_norm={"momentum": 0.2, "adamw": 1.0}.get(case["optimizer"]),
            merge=merged,
            loss_of_step=partial(additions.loss_of_step, case),
            **({"after_step": follower.after_step} if follower else {}),
            always=[p for name, p in stock.named_parameters() if sees and p.requires_grad and _IN_TOWER.match(name)],
        )
        actual, expected = (_since(start, update) for update in (actual, expected))
        if case["dtype"] == "bfloat16":  # other metrics are differences and counts, which its rounding swamps
            expected = Update([{"grad_norm": line["grad_norm"]} for line in expected.metrics], expected.change)
        elif not offline and case["extra"] == "none":
            assert actual.metrics[0]["sampling/sampling_logp_difference/mean"] < 1e-4
        if case["optimizer"] == "adamw_8bit":  # its bound is on the whole update, since tensors share blocks
            actual, expected = _joined(actual), _joined(expected)
        assert_close(actual, expected, _TOLERANCES.get(case["optimizer"]) or _TOLERANCES.get(case["dtype"], 1e-4))

    def _train(self, case, names):
        def run(case, at):
            return self._ranks(count_of_ranks(case)).run(_on_rank, case, on_rank, compose(_words(case, names)), at)

        if case["ending"] == "signal":
            assert all("after step 1;" in str(stop) for stop in run(case, {("updating", 0): signal_last_rank}))
        elif case["ending"] != "none":
            phase = ("updating", 1) if case["ending"] == "kill" else ("saving a checkpoint", 2)
            with pytest.raises(RankError) as ending:
                run(case, {phase: partial(_kill_last_rank, names["run"].with_name("killed"))})
            assert names["run"].with_name("killed").exists(), ending.value
        run(case if case["ending"] == "none" else in_another_layout(case), {})
        if case["ending"] != "none":
            assert "resuming after step 1," in (names["run"] / "logs/rank-0.log").read_text()

    def _script(self, case, names, rows, held_out):
        def run(case, *steps):
            arguments = case, _words(case, names), *json.loads(json.dumps([rows, held_out])), names["run"], steps
            self._ranks(count_of_ranks(case)).run(_on_rank, case, take_steps, *arguments)

        if case["ending"] == "none":
            run(case, *(1, 2)[: 1 + (case["dtype"] == "float32")])
        else:
            run(case, 1)
            run(in_another_layout(case), 2)

    def _model(self, family, classifier=False):
        folder = self._models / (family + "-classifier" * classifier)
        if folder.exists():
            return folder
        if classifier:
            shutil.copytree(self._model(family), folder)
            torch.manual_seed(0)
            stock = reference.load(self._model(family), AutoModelForSequenceClassification, num_labels=1)
            stock.save_pretrained(folder)
        elif "+pictures" in family:
            tiny_vision_model(folder, family.partition("+")[0], seed=family.count("+"))
        elif family == "teacher":  # of another family and size, with rows that only pad its head
            wider = {"hidden_size": 48, "num_attention_heads": 6, "vocab_size": 64}
            tiny_model(folder, "gemma2", seed=2, **families.FAMILIES["gemma2"] | wider)
        elif family == "balanced_mixtral":
            asking = {"output_router_logits": True, "router_aux_loss_coef": _BALANCING}
            tiny_model(folder, "mixtral", **families.FAMILIES["mixtral"] | asking)
        else:
            families.build(family, folder)
        if family.startswith("gemma4") and not classifier:
            _soften_attention(folder / "model.safetensors")
        return folder


def _soften_attention(file):
    """Gemma 4 does not scale its scores. A random one's are so sharp that float32 itself is 2e-4 from float64."""
    weights = {name: value * (0.25 if "q_norm" in name else 1) for name, value in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})


def _words(case, names):
    return [word.format(**names) for word in (*ALWAYS.split(), *words_of(case))]


def _on_rank(case, function, *arguments):
    with ExitStack() as stack:
        stack.enter_context(comparing_collectives())
        stack.enter_context(mock.patch("framework.tasks.train.write_run_report", return_value=None))
        if not os.environ.get("DRAWN_COMPILE"):  # fused layers run uncompiled, which saves half a minute a family
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, size in SHRUNK.items() if case["thresholds"] == "shrunk" else ():
            stack.enter_context(mock.patch(name, size))
        return function(*arguments)


def _kill_last_rank(mark, rank):
    if rank == torch.distributed.get_world_size() - 1:
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def _rows(case):
    """Six rows: a step of four, and one of two, which is fewer than three or four ranks."""
    draw, shape = random.Random(f"rows {case['seed']}"), case["rows"]
    long_ones, rows, sequences = (draw.randrange(4), 4 + draw.randrange(2)), [], []

    def tokens(fewest, most):
        return draw.choices(range(4, 44), k=round(math.exp(draw.uniform(math.log(fewest), math.log(most)))))

    for place in range(6):
        sizes = {"uneven": (1, 50), "crumbs": (1, 3), "one_long": (20, 45) if place in long_ones else (1, 3)}
        prompt, first, second = (tokens(*sizes.get(shape, (2, 16))) for _ in range(3))
        if shape == "forest" and sequences:  # it leaves an earlier sequence anywhere, and so do its sides each other
            parent = draw.choice(sequences[-3:])
            whole = parent[: draw.randint(len(parent) // 2, len(parent))] + first
            cut = draw.randrange(1, len(whole) - 1)
            prompt, first, second = whole[:cut], whole[cut:], whole[cut : draw.randrange(cut, len(whole))] + second
        second += [5] * (first == second)
        sequences += [prompt + first, prompt + second]
        shapes = {
            "completions": {"completion_ids": first},
            "labelled": {"completion_ids": first, "label": draw.random() < 0.6},
            "pairs": {"chosen_ids": first, "rejected_ids": second},
            # The first prompt's samples never tie, so that there is always a gradient.
            "prompts": {"prompt_length": len(prompt) if place % 4 else 1, "tokens": prompt},
        }
        kind = _KINDS.get(case["objective"], "pairs") if case["objective"] in OFFLINE else "prompts"
        weight = {"weight": (2.0, 0.5, 3.0)[place % 3]} if case["objective"].endswith("probe") else {}
        if case["objective"] == "emphasised" and place != 1:  # which gets the default
            weight = {"emphasis": [token % 4 / 2 + 0.25 for token in first]}
        gain = {"gain": streams.gains(prompt + first)} if case["inputs"] == "gains" else {}
        rows.append({"prompt_ids": prompt} | shapes[kind] | weight | gain | teaching.columns(case, place, prompt))
    return rows


def _samples(case, run, rows):
    """Each step's rollouts, with their rows' columns, and with only the fields that the reference believes."""
    believed = "prompt_ids", "completion_ids", "sequences", "reward", "given", "role", "group", "tag", "sampler_logp"
    believed = believed[case["family"] in SEEING :]  # a row's own ids know their pictures
    steps = reference.read_rollouts(run, 3).values()
    steps = additions.with_tags(steps) if case["extra"] == "samples" else steps
    steps = [[sources.in_one_source(line, rows, case) for line in own] for own in steps]
    steps = [sources.in_roles(own, rows) for own in steps] if case["rollouts"] == "roles" else steps
    batches = [[rows[line["row"]] | {name: line.get(name) for name in believed} for line in own] for own in steps]
    return batches * 2 if case["rollouts"] in ("two_passes", *BY_AGENT) else batches


def _stock(case, model):
    classifier = case["objective"] == "reward"
    stock = reference.load(model, AutoModelForSequenceClassification) if classifier else reference.load(model)
    if case["inputs"] == "gains":
        streams.amplify(stock)
    if case["adapter"] == "frozen":
        for name, parameter in stock.named_parameters():
            parts = name.split(".")
            first_layers = "layers.0." in name and any(part.endswith("_proj") for part in parts)
            parameter.requires_grad_(not (first_layers or any(part.startswith("embed") for part in parts)))
    elif case["adapter"] != "none":
        settings = {"modules_to_save": ["lm_head"], "use_rslora": True} if case["adapter"] == "lora_and_head" else {}
        settings |= {"task_type": "SEQ_CLS"} if classifier else {}
        if case["adapter"] == "lora_and_head" and stock.config.tie_word_embeddings:
            settings["ensure_weight_tying"] = True
        settings["exclude_modules"] = (
            _IN_TOWER.pattern if case["family"] in SEEING else _NOT_ADAPTED.get(case["family"])
        )
        return reference.with_lora(stock, seed=int(case["seed"]), r=4, lora_alpha=8, **settings)
    return stock


def _loss(case, load_teacher):
    def jsd(*options):
        teacher = load_teacher()
        return reference.jsd(lambda _: teacher, *options, as_taught=teaching.as_taught)

    name, lagged = case["objective"], case["rollouts"] == "lagged"
    sampling = {"temperature": _TEMPERATURE, "max_new_tokens": 6 * (8 if case["rollouts"] in BY_AGENT else 1)}
    online = partial(reference.Online, name, lagged=lagged, **sampling)
    loss = {
        "sft_with_prompts": lambda: partial(reference.sft, completion_only_loss=False),
        "emphasised": lambda: reference.emphasised,
        "dpo": lambda: partial(reference.dpo, rpo_alpha=0.2),
        "pairs_probe": lambda: partial(reference.pairs_probe, prompt=False),
        "reward": lambda: reference.bradley_terry,
        "distill_offline": lambda: jsd(0.5),
        "distill": lambda: jsd(1, _TEMPERATURE),
        "grpo": partial(online, beta=0.2),
        "gspo": partial(online, epsilon=0.1, epsilon_high=0.15),
        "online_dpo": lambda: partial(reference.online_dpo, temperature=_TEMPERATURE),
        "rollouts_probe": partial(reference.RolloutsProbe, name, **sampling),
        **critics.losses(lagged=lagged, **sampling),
    }.get(name, lambda: reference.OFFLINE[name] if name in OFFLINE else online())()
    return reference.Balanced(loss, _BALANCING) if case["family"] == "balanced_mixtral" else loss


def _learning_rate(case, stock, loss, rows):
    """One at which a step shows far above the weights' rounding, and does not throw the model into chaos."""
    if case["optimizer"] != "sgd":
        return 1.0 if case["optimizer"] == "momentum" else 0.005
    norm = 4.0
    if case["objective"] in OFFLINE:
        trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
        frozen = copy.deepcopy(stock).requires_grad_(False)
        gradients = torch.autograd.grad(loss(stock, frozen, rows)[0], trained, materialize_grads=True)
        norm = float(torch.nn.utils.get_total_norm(gradients))
    return float(f"{(0.2 if case['dtype'] == 'float32' else 30) / norm:.2g}")


def _optimizer(case, stock, lr):
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    adam = {"lr": lr, "eps": 1e-3, "weight_decay": 0.1}
    match case["optimizer"]:
        case "sgd":
            return torch.optim.SGD(trained, lr)
        case "momentum":
            second = {parameter for name, parameter in stock.named_parameters() if ".layers.1." in name}
            groups = [[parameter for parameter in trained if (parameter in second) == own] for own in (False, True)]
            optimizer = torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "lr": 0.3}], lr, momentum=0.9)
            linear = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.5, total_iters=1)
            optimizer.register_step_post_hook(lambda *_: linear.step())
            return optimizer
        case "muon":
            return reference.Muon(stock, **adam)
    return torch.optim.AdamW(reference.adam_groups(trained), **adam)


def _adapter_weights(stock):
    return {
        name: value.clone() for name, value in get_peft_model_state_dict(stock, save_embedding_layers=False).items()
    }


def _joined(update):
    return Update(update.metrics, {"all": torch.cat([value.flatten() for _, value in sorted(update.change.items())])})


def _since(start, update):
    """An adapter's update as a change, since its starting values would dwarf a mistake."""
    return Update(update.metrics, {name: value - start.get(name, 0) for name, value in update.change.items()})
