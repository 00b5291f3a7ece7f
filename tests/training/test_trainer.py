"""`framework.Trainer`, as a script uses it. The drawn tests judge its updates in every layout."""

import asyncio
import gc
import json
import os
import random
import re
import runpy
import subprocess
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import framework
from framework import UserError
from framework.data.example import Continuation, Example
from framework.loss import Completions, Pairs, Terms, needs
from framework.testing import Update, assert_close, tiny, tiny_rows
from framework.testing.parity import update_of
from tests import reference
from tests.commands import Command, torchrun_like
from tests.pages import blocks, write_examples
from tests.runs import Run

PAGE = Path(__file__).parents[2] / "docs/your-own-loop.md"
SGD = "optim=sgd", "optim.lr=0.05", "optim.max_grad_norm=0"
SHARDED = "sp=zigzag", "zero=stage3", "zero.persistence_threshold=0"
DEMOS, PAIRS, PROMPTS = tiny_rows("completions"), tiny_rows("pairs"), tiny_rows("prompts")


def opened(model, *words):
    return framework.Trainer(f"model.path='{model}'", *SGD, *words)


def update(model, folder, metrics=()):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    return update_of(model, folder)


@pytest.mark.slow
def test_in_a_notebook_one_trainer_follows_another_and_leaves_the_process_as_it_was(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    framework.Trainer  # noqa: B018 (the first import sets the libraries' variables)
    losses, environment, generator = [], None, torch.get_rng_state()
    for words in (("zero=stage3",), ("peft=lora", "peft.dropout=0.1")):
        with opened(llama, *words) as trainer:
            before = random.getstate()
            losses.append(trainer.forward_backward(DEMOS)["loss"])
            trainer.optim_step()
            assert random.getstate() == before
            assert trainer.config.model.gradient_checkpointing  # and not the generated task's default
        assert dict(os.environ) == (environment := environment or dict(os.environ))
        assert not torch.distributed.is_initialized()
        assert "RANK" not in os.environ
    assert losses[0] == pytest.approx(losses[1])
    assert torch.equal(torch.get_rng_state(), generator)
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="closed"):
        trainer.logprobs(DEMOS)


@pytest.mark.slow
def test_a_closed_trainer_holds_no_weights_although_a_variable_holds_it(llama):
    with opened(llama, "zero=stage3", "zero.bucket_size=1000", "model.dtype=bfloat16") as trainer:
        trainer.forward_backward(PAIRS, "dpo")
        trainer.optim_step()
        models = trainer.policy.model, trainer.reference.model
        weights = [getattr(weight, "ds_tensor", weight) for model in models for weight in model.parameters()]
        masters = [weakref.ref(master) for master in trainer.engine.partition.masters()]
    assert sum(weight.numel() for weight in weights) == 0
    del models, weights
    gc.collect()
    assert not any(master() is not None for master in masters)


def test_loading_drops_a_gradient_and_the_optimizers_state_in_bfloat16_too(llama, tmp_path):
    words = "zero=stage2", "zero.bucket_size=1000", "model.dtype=bfloat16", "optim.lr=0.01"
    with framework.Trainer(f"model.path={llama}", *words) as trainer:
        trainer.save(tmp_path / "start")
        for name in ("first", "again"):
            trainer.forward_backward(DEMOS)
            trainer.optim_step()
            trainer.export(tmp_path / name)
            trainer.forward_backward(PAIRS, "simpo")
            trainer.load(tmp_path / "start")
    first, again = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "again"))
    torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_it_samples_inside_a_running_event_loop_as_a_notebook_has(llama):
    async def cell():
        with opened(llama, f"reward.functions=['{tiny.__file__}:tiny_reward']") as trainer:
            return trainer.sample(PROMPTS[:1], max_new_tokens=3)

    ((sample,),) = asyncio.run(cell())
    assert [sample.reward] == tiny.tiny_reward([sample.ids.tolist()])


def _saving_on_disks_of_their_own(model, folder):
    with opened(model) as trainer:
        unaware = mock.patch.object(trainer, "_agreeing", return_value=nullcontext([]))  # that their folders differ
        with unaware, pytest.raises(UserError, match="share"):
            trainer.save(folder / str(trainer.rank))


def test_a_checkpoint_that_the_nodes_write_to_different_disks_is_an_error(ranks, llama, tmp_path):
    ranks(2).run(_saving_on_disks_of_their_own, llama, tmp_path)


def across_rows(rows: Completions) -> Terms:
    return Terms((rows.mean_logp - rows.mean_logp.mean()) ** 2)


def unasked(rows: Completions) -> Terms:
    return Terms(rows.mean(rows.entropy))


def broken(rows: Pairs) -> Terms:
    return Terms(rows.chosen.nothing)


def _example(*ids, **fields):
    return Example(0, np.array([5]), (Continuation(np.array(ids), np.ones(len(ids), bool), **fields),))


MISTAKES = [
    (lambda t: t.forward_backward([DEMOS[0], {"prompt": "a"}]), "row 1: .*completion"),
    (lambda t: t.forward_backward(DEMOS[0]), "a list of dicts"),
    (lambda t: t.forward_backward(["text"]), "row 0: it is a str"),
    (lambda t: t.forward_backward([{"prompt_ids": [5] * 5000, "completion_ids": [6]}]), "row 0 needs 5,001 tokens"),
    (lambda t: t.forward_backward([DEMOS[0] | {"weights": [1.0]}]), "`weights`, which this loss does not read"),
    (lambda t: t.forward_backward([_example(10**6)]), "token ids from 0"),
    (lambda t: t.forward_backward([_example(6, inputs={"gain": [1]})]), "input streams of the model's family"),
    (lambda t: t.forward_backward([_example(6)], "dpo"), "two sides"),
    (lambda t: t.forward_backward(PAIRS, "simpo", bta=1), "did you mean beta"),
    (lambda t: t.forward_backward(PAIRS, "simpo", beta=-1), "beta=-1"),
    (lambda t: t.forward_backward(PAIRS, "nope"), "loss=nope is not installed"),
    (lambda t: t.forward_backward(PAIRS, "reward"), "algo=reward"),
    (lambda t: t.forward_backward(DEMOS, "distill_offline"), "teacher.path"),
    (lambda t: t.forward_backward(tiny_rows("labelled")[:1], "kto"), "too small"),
    (lambda t: t.forward_backward(DEMOS, weight=float("nan")), "weight=nan"),
    (lambda t: t.forward_backward(DEMOS, across_rows), "depend on the layout"),
    (lambda t: t.forward_backward(DEMOS, unasked), "entropy=True"),
    (lambda t: t.forward_backward(PAIRS, broken), "the loss failed: AttributeError"),
    (lambda t: t.forward_backward(DEMOS, lambda rows: None), "annotate it"),
    (lambda t: t.forward_backward(DEMOS, "grpo"), "row 0 has no `advantage`"),
    (lambda t: t.forward_backward([_example(6, 7, streams={"advantages": [1, 2]})], "gspo"), "one advantage"),
    (lambda t: t.forward_backward([DEMOS[0] | {"advantage": [1.0] * 99}], "grpo"), "99 values"),
    (
        lambda t: t.forward_backward([r | {"advantage": 1} for r in (DEMOS[0] | {"old_logp": 0}, DEMOS[1])], "grpo"),
        "some",
    ),
    (lambda t: t.optim_step(lr=-1), "lr=-1"),
    (lambda t: t.sample(PROMPTS, n=0), "n=0"),
    (lambda t: t.sample(PROMPTS, max_tokens=3), "did you mean max_new_tokens"),
    (lambda t: t.sample(PROMPTS, max_new_tokens=5000), "no room"),
    (lambda t: t.load("nowhere"), "holds no checkpoint"),
    (lambda t: t.save("saved", {"file": Path()}), "PosixPath"),
    (lambda t: t.save(Path(__file__).parent), "something else"),
    (lambda t: t.export(Path(__file__).parent), "something else"),
    (lambda t: t.export(t.config.model.path), "a model that this trainer reads"),
]
OF_ONE_RANK = [
    (lambda t: t.forward_backward(DEMOS[t.rank :]), "ranks 0 and 1 were given different rows"),
    (lambda t: t.forward_backward(PAIRS, "simpo", beta=1 + t.rank), "different rows or arguments"),
    (lambda t: t.forward_backward([DEMOS[0] | {"advantage": t.rank}], "grpo"), "different rows"),
    (lambda t: t.forward_backward([{}] if t.rank else DEMOS), "row 0"),
    (lambda t: t.logprobs(DEMOS) if t.rank else t.save("saved"), "called save and logprobs"),
    (lambda t: t.optim_step(lr=t.rank), "different"),
]


def picky(rows: Completions) -> Terms:
    """Fails on one real row alone, and so on one rank."""
    assert len(DEMOS[-1]["completion_ids"]) + 20 not in rows.lengths.tolist(), "not this row"
    return Terms(-rows.mean_logp)


def _making_mistakes(model, folder):
    with opened(model, "data.max_length=4096", "train.micro_tokens=1", "zero=stage3") as trainer:
        with pytest.raises(UserError, match="no gradient"):
            trainer.optim_step()
        trainer.forward_backward(PAIRS, "simpo")
        odd = DEMOS[-1] | {"completion_ids": DEMOS[-1]["completion_ids"] + [5] * 20}
        with pytest.raises(UserError, match=r"(?s)not this row.*has been dropped"):
            trainer.forward_backward([*DEMOS, odd], picky)
        trainer.forward_backward(DEMOS)
        for mistake, message in MISTAKES + OF_ONE_RANK:
            with pytest.raises(UserError, match=message):
                mistake(trainer)
        trainer.forward_backward([])
        trainer.optim_step()
        trainer.export(folder / "final")


@pytest.mark.slow
def test_a_mistake_is_raised_on_all_ranks_and_the_trainer_goes_on(ranks, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks(2).run(_making_mistakes, llama, tmp_path)
    assert_close(
        update(llama, tmp_path), Update([], reference.train(reference.load(llama), reference.sft, [DEMOS]).change)
    )
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("word", "remedy"), [("algo.also.sft.path=a", "for each loss"), ("launcher.nproc=2", "torchrun")]
)
def test_a_word_that_a_script_would_not_heed_is_refused(llama, word, remedy):
    with pytest.raises(UserError, match=remedy):
        opened(llama, word)
    assert not torch.distributed.is_initialized()


def test_after_ctrl_c_inside_a_pass_the_weights_can_be_saved_but_not_trained(llama, tmp_path):
    with opened(llama) as trainer:
        with (
            mock.patch.object(trainer.engine, "backward", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            trainer.forward_backward(DEMOS)
        with pytest.raises(UserError, match="cut short"):
            trainer.forward_backward(DEMOS)
        trainer.save(tmp_path / "saved")
    assert (tmp_path / "saved/checkpoint.json").exists()


def _logprobs_and_samples(model, words):
    with opened(model, *words) as trainer:
        rows = [DEMOS[0], PAIRS[1], _example(6, 7)]
        drawn = [
            trainer.sample(PROMPTS[:3], n=2, max_new_tokens=5, **how) for how in ({}, {}, {"seed": 1}, {"seed": 1})
        ]
        greedy = trainer.sample(PROMPTS[:1], n=2, max_new_tokens=3, temperature=0)[0]
        return trainer.logprobs(rows), drawn, greedy


@pytest.mark.slow
def test_logprobs_are_the_stock_models_and_samples_do_not_depend_on_the_layout(ranks, llama):
    stock, (alone,) = reference.load(llama), ranks(1).run(_logprobs_and_samples, llama, ())
    sequences = [[(DEMOS[0], "completion_ids")], [(PAIRS[1], "chosen_ids"), (PAIRS[1], "rejected_ids")]]
    sequences.append([({"prompt_ids": [5], "own": [6, 7]}, "own")])
    expected = [[reference.score(stock, row["prompt_ids"], row[side]).logp for row, side in own] for own in sequences]

    def ids(groups):
        return [sample.ids.tolist() for group in groups for sample in group]

    for logprobs, drawn, greedy in (alone, *ranks(2).run(_logprobs_and_samples, llama, SHARDED)):
        torch.testing.assert_close([list(map(torch.from_numpy, own)) for own in logprobs], expected)
        assert list(map(ids, drawn)) == list(map(ids, alone[1]))
        assert ids(drawn[0]) != ids(drawn[1]) != ids(drawn[2]) == ids(drawn[3])
        for sample in (drawn[0][2][1], *greedy):
            scored = reference.score(stock, sample.prompt_ids.tolist(), sample.ids.tolist())
            assert (
                scored.greedy.all() if sample in greedy else np.allclose(sample.logps, scored.logp.detach(), atol=1e-5)
            )


@pytest.mark.slow
def test_rows_of_one_prompt_compute_it_once_however_long_it_is(llama):
    prompt = [5 + n % 7 for n in range(3000)]
    rows = [{"prompt_ids": prompt, "completion_ids": [12 + n] * 10, "advantage": n - 1.5} for n in range(4)]
    with opened(llama, "data.max_length=4096") as trainer:
        assert trainer.forward_backward(rows, "grpo")["tokens"] == 3000 + 4 * 10


def test_an_advantage_for_each_token_weighs_that_token(llama, tmp_path):
    draw = np.random.default_rng(0)
    rows = [row | {"advantage": draw.normal(size=len(row["completion_ids"]))} for row in DEMOS[:3]]
    rows.append(DEMOS[3] | {"advantage": 0.7})

    def plain(policy, _, rows):
        scored = [reference.score(policy, row["prompt_ids"], row["completion_ids"]).logp for row in rows]
        return -reference.token_mean(
            s * torch.as_tensor(row["advantage"]) for s, row in zip(scored, rows, strict=True)
        ), {}

    with opened(llama) as trainer:
        trainer.forward_backward(rows, "dapo")
        trainer.optim_step()
        trainer.export(tmp_path / "final")
    assert_close(update(llama, tmp_path), Update([], reference.train(reference.load(llama), plain, [rows]).change))


@pytest.mark.slow
def test_a_trainer_takes_up_a_runs_checkpoint_and_the_command_line_exports_a_trainers(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", ("algo=sft", "peft=lora", "train.steps=2"))
    run.train(ranks(2), "zero=stage3")
    with framework.Trainer(f"model.path={llama}", "peft=lora") as trainer:
        (tmp_path / "saved").mkdir()
        trainer.save(tmp_path / "saved")
        (tmp_path / "saved/notes.txt").write_text("mine")
        assert (trainer.load(run.folder), trainer.step) == ({}, 2)
        trainer.save(tmp_path / "saved")
    assert (tmp_path / "saved/notes.txt").read_text() == "mine"
    framework.run("task=export", f"task.checkpoint={tmp_path / 'saved'}", f"task.output={run.folder / 'again'}")
    torch.testing.assert_close(run.weights("again"), run.weights(), rtol=0, atol=0)


@needs(reference=True)
def drift(rows: Completions) -> Terms:
    return Terms(-rows.mean_logp, {"drift": (rows.logp - rows.ref_logp).abs()})


def test_the_reference_of_an_adapter_that_is_continued_is_that_adapter(llama, tmp_path):
    adapted = reference.with_lora(reference.load(llama))
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * ("lora_B" in name)
    adapted.save_pretrained(tmp_path)
    with opened(tmp_path, "peft=lora") as trainer:
        assert trainer.forward_backward(DEMOS, drift)["drift"] < 1e-5
        trainer.optim_step()
        assert trainer.forward(DEMOS, drift)["drift"] > 1e-3


def _run_script(script, *words):
    with mock.patch.object(sys, "argv", [str(script), *words]):
        runpy.run_path(str(script), run_name="__main__")


def test_an_example_of_the_manual_runs(llama, tmp_path, monkeypatch):
    script = "mixed.py"
    monkeypatch.chdir(tmp_path)
    write_examples(PAGE, tmp_path)
    assert len((tmp_path / script).read_text().splitlines()) <= 25
    _run_script(script, f"model.path={llama}")
    assert list((tmp_path / "checkpoint").glob("*.safetensors"))


def _under_torchrun(folder, *arguments):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", *arguments
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _script_instead_of_the_command(*arguments):
    _run_script(*arguments)
    sys.exit()


def _with_torchruns_variables(folder, *arguments):
    script = partial(_script_instead_of_the_command, *arguments)
    with torchrun_like(2) as places:
        commands = [Command(folder, environment=place, before=script) for place in places]
        return "".join(command.succeeds().output for command in commands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "steps"), [(_with_torchruns_variables, 3), pytest.param(_under_torchrun, 20, marks=pytest.mark.long)]
)
def test_the_manuals_grpo_makes_the_same_updates_alone_and_on_two_ranks(
    llama, tmp_path, monkeypatch, capsys, launch, steps
):
    (text,) = (block for block in blocks(PAGE, "python") if block.startswith("# grpo.py"))
    assert len(text.splitlines()) < 40
    words = f"model.path={llama}", *SGD
    for name in ("alone", "ranks"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "grpo.py").write_text(text.replace("= 20,", f"= {steps},"))
    monkeypatch.chdir(tmp_path / "alone")
    _run_script("grpo.py", *words)
    printed = launch(tmp_path / "ranks", "grpo.py", *words, *SHARDED)
    rewards = [re.findall(r"reward (\S+)", out) for out in (capsys.readouterr().out, printed)]
    assert rewards[0] == rewards[1]
    assert len(rewards[0]) == steps
    start = load_file(llama / "model.safetensors")
    ours, theirs = (load_file(tmp_path / name / "model/model.safetensors") for name in ("ranks", "alone"))
    assert_close(*(Update([], {name: own[name] - start[name] for name in start}) for own in (ours, theirs)))


def _mixing(model, folder, words):
    with opened(model, *words) as trainer:
        for _ in range(2):
            trainer.forward_backward(DEMOS[:4])
            trainer.sample(PROMPTS[:1], max_new_tokens=2)
            trainer.forward_backward(PAIRS[2:], loss="dpo", weight=0.5, beta=0.3)  # the reference loads here
            trainer.optim_step()
        trainer.export(folder / "final")


@pytest.mark.slow
def test_two_losses_add_up_each_over_its_own_rows(ranks, llama, tmp_path):
    def both(policy, start, _):
        demos, pairs = reference.sft(policy, start, DEMOS[:4]), reference.dpo(policy, start, PAIRS[2:], beta=0.3)
        return demos[0] + 0.5 * pairs[0], {}

    ranks(2).run(_mixing, llama, tmp_path, SHARDED)
    assert_close(update(llama, tmp_path), Update([], reference.train(reference.load(llama), both, [None] * 2).change))
