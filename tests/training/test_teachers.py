"""Teachers' own prompts, and models that follow the policy. The drawn tests judge their updates in every layout."""

import io
import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer

import framework
from framework import UserError
from framework.data.example import Continuation, Example
from framework.tasks.rank import checked_job
from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.drawn.pictures import _processor, _tokens
from tests.runs import Run
from tests.vision_models import tiny_picture, tiny_vision_model

SGD = "optim=sgd", "optim.lr=0.05", "optim.max_grad_norm=0"
TURN, EOS = 3, 1


def letters(model, text):
    return [AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(letter) for letter in text]


def asking(model, *pieces):
    """The ids of a user's turn in the tiny template, from text and ids."""
    said = [token for piece in pieces for token in (letters(model, piece) if isinstance(piece, str) else piece)]
    return [TURN, *letters(model, "u\n"), *said, EOS, TURN, *letters(model, "a\n")]


def judged(completion_ids, log_extra, **_):
    log_extra("why", [f"not {len(ids)}<eos>" for ids in completion_ids])
    return [sum(ids) % 17 / 16 for ids in completion_ids]


def with_a_better_sibling(row, sample, others):
    best = max(others, key=lambda other: other.reward)
    asked = row["prompt"][-1]["content"]
    return f"{asked} {sample.feedback['why']} {best.text}" if best.reward > sample.reward else None


@pytest.mark.slow
def test_the_policy_learns_from_itself_with_feedback_and_a_better_sample(ranks, llama, tmp_path):
    rows = [{"prompt": text} for text in ("why?", "who is it?", "a", "how so", "and then?", "b")]
    own = f"teacher.prompt='{__file__}:with_a_better_sibling'", f"reward.functions=['{__file__}:judged']"
    words = "algo=distill teacher.path=policy algo.num_generations=3 data.chat=true"
    actual = train(ranks(1), llama, rows, tmp_path, *words.split(), *own)
    steps = list(reference.read_rollouts(tmp_path / "run", 3).values())

    def as_taught(line):
        others = [x for step in steps for x in step if x["group"] == line["group"] and x is not line]
        if (best := max(others, key=lambda other: other["reward"]))["reward"] > line["reward"]:
            text = f"{rows[line['row']]['prompt']} not {len(line['completion_ids'])}<eos> {best['completion']}"
            return line | {"prompt_ids": asking(llama, text)}  # where `<eos>` is five letters

    model = reference.load(llama)
    assert_close(actual, reference.train(model, reference.jsd(lambda _: model, 1, as_taught=as_taught), steps))
    shares = [np.mean([as_taught(line) is not None for line in step]) for step in steps]
    assert [line["teacher/frac_prompted"] for line in actual.metrics] == pytest.approx(shares)


def with_the_answer(row):
    return f"it is {row['answer']}"


def _distilled(model, words, calls):
    """For each call's rows: its metrics and the tokens of each pass, or else its error."""
    found, passes = [], []
    with framework.Trainer(f"model.path='{model}'", "teacher.path=policy", *SGD, *words) as trainer:
        embeddings = trainer.policy.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, given, __: passes.append(given[0].numel()))
        for rows in calls:
            passes.clear()
            try:
                found.append(trainer.forward_backward(rows, "distill_offline") | {"passes": list(passes)})
            except UserError as error:
                found.append(str(error))
    return found


def self_loss(model, ours, theirs):
    stock, taught = reference.load(model), dict(zip(map(id, ours), theirs, strict=True))
    loss = reference.jsd(lambda _: stock, 1, as_taught=lambda row: taught[id(row)])
    return pytest.approx(loss(stock, None, ours)[0].item(), rel=1e-4)


@pytest.mark.slow
def test_what_becomes_of_a_prompt_that_is_shared_too_long_missing_or_in_a_branched_episode(ranks, llama):
    hint, answers = "x" * 100, ([5, 6, 7], [8, 9], [10])
    shared = [{"prompt_ids": [11, 12], "completion_ids": ids, "teacher_prompt": hint} for ids in answers]

    def episode(*sequences):
        marks = [np.arange(len(ids)) >= len(ids) - 2 for ids in sequences]
        branches = tuple(Continuation(np.array(ids), own) for ids, own in zip(sequences, marks, strict=True))
        return Example(0, np.zeros(0, int), branches, {"prompt": "abc", "teacher_prompt": "zzzbc"}, first_turn=0)

    def row(*sequences):
        return {"sequences": [{"ids": ids, "trained": [[len(ids) - 2, len(ids)]]} for ids in sequences]}

    first, rewritten, z = [4, 5, 6, 20, 21], [4, 5, 9, 20, 22, 23], letters(llama, "zzz")
    calls = shared, [shared[0], shared[1] | {"teacher_prompt": 2 * hint}], [episode(first, rewritten)]
    calls += [episode(first, [30, 31, 32])], tiny_rows("completions")[:1], [shared[0] | {"teacher_prompt": 3}]
    ((once, too_long, branched, forked, missing, number),) = ranks(1).run(
        _distilled, llama, ["data.max_length=150", "train.micro_tokens=16"], calls
    )
    assert once["passes"] == [100 + 6, 2 + 6]
    assert once["loss"] == self_loss(llama, shared, [x | {"prompt_ids": letters(llama, hint)} for x in shared])
    assert (too_long["trained_tokens"], too_long["teacher/frac_prompted"]) == (3, 0.5)
    assert branched["loss"] == self_loss(llama, [row(first, rewritten)], [row(z + first[1:], z + rewritten[1:])])
    assert "does not begin as its first did" in forked
    assert "nothing to teach on row 0" in missing
    assert "the teacher's prompt is 3; give text" in number


@pytest.mark.slow
def test_a_teacher_with_its_own_prompt_sees_the_rows_pictures(ranks, tmp_path):
    model, pictures = tiny_vision_model(tmp_path / "model", "qwen3_vl"), [tiny_picture(0), tiny_picture(1, 12, 40)]
    shown = [_tokens(_processor(model), Image.open(io.BytesIO(content))) for content in pictures]
    start, end = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["<|vision_start|>", "<|vision_end|>"])
    rows = [{"prompt": "what?", "completion": "a cat", "answer": "cat", "images": [own]} for own in pictures]
    words = f"teacher.prompt='{__file__}:with_the_answer'", "sp=zigzag", "zero=stage3", "teacher.mix=0.5"
    ours, theirs = (
        [
            {"prompt_ids": asking(model, [start, *own, end], text), "completion_ids": [*letters(model, "a cat"), EOS]}
            for own in shown
        ]
        for text in ("what?", "it is cat")
    )
    assert ranks(2).run(_distilled, model, words, [rows])[0][0]["loss"] == self_loss(model, ours, theirs)


def stored(folder, slot):
    runs = defaultdict(dict)
    for file in folder.glob("tensors-*"):
        for key, values in load_file(file).items():
            own, name, start = key.split("/")
            runs[own, name][int(start)] = values
    return torch.cat([own[at] for (kind, _), own in sorted(runs.items()) if kind == slot for at in sorted(own)])


def _averaging(model, folder, words, start, steps):
    with framework.Trainer(f"model.path='{model}'", *SGD, "model.dtype=bfloat16", *words) as trainer:
        if start is not None:
            trainer.load(folder / str(start))
        for _ in range(steps):
            trainer.forward_backward(tiny_rows("pairs")[:2], "dpo")
            trainer.optim_step()
            trainer.save(folder / str(trainer.step))


@pytest.mark.slow
def test_a_small_mix_survives_bfloat16_and_starts_from_a_checkpoint_that_has_no_average(ranks, llama, tmp_path):
    mix = 1e-3
    ranks(1).run(_averaging, llama, tmp_path, (), None, 1)
    ranks(2).run(_averaging, llama, tmp_path, (f"reference.mix={mix}", "zero=stage1"), 1, 1)
    offloaded = "zero=stage3", "zero.offload_optimizer=true", "zero.offload_params=true"
    ranks(2).run(_averaging, llama, tmp_path, (f"reference.mix={mix}", *offloaded), 2, 1)
    first, second, third = (stored(tmp_path / str(step), "weight").double() for step in (1, 2, 3))
    moved, expected = stored(tmp_path / "3", "reference") - first, first.lerp(second, mix).lerp(third, mix) - first
    assert (moved - expected).norm() < 0.02 * expected.norm()  # float32's own rounding of so small a move
    assert expected.abs().max() < 1e-3 * first.abs().mean()  # which is less than a step of bfloat16


@pytest.mark.slow
def test_verify_follows_a_teachers_own_prompt(ranks, llama, tmp_path):
    rows = tiny_rows("completions", teacher_prompt=["so", "a longer one"])
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = "task=verify algo=distill_offline teacher.path=policy teacher.sync_every=2 sp=ulysses zero=stage3"
    run = Run(llama, tmp_path / "run", (*words.split(), f"data.path='{data}'"))
    assert run.train(ranks(2))[0]["gradient_difference"] < 1e-4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"algo=distill teacher.path=policy teacher.prompt='{__file__}:asking'", "takes any of row, sample, others"),
        ("algo=distill teacher.path=other teacher.mix=0.1", "set teacher.path=policy"),
        ("algo=dpo reference=cached reference.sync_every=2", "cannot be scored ahead"),
    ],
)
def test_settings_that_would_teach_nothing_or_be_ignored_are_refused(llama, tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        checked_job(Run(llama, tmp_path / "run", tuple(words.split())).config(), 1, quiet=True)
