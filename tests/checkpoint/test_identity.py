import json
import shutil

import pytest
import torch

from framework.checkpoint.identity import Identity
from framework.cli.compose import compose
from framework.errors import UserError
from framework.tasks.rank import checked_job
from framework.testing import tiny_model, tiny_rows
from tests.runs import GRPO, Run, assert_identical


@pytest.fixture(scope="module")
def stopped(ranks, llama, tmp_path_factory):
    run = Run(llama, tmp_path_factory.mktemp("stopped") / "run")
    run.stop(ranks(1), 3)
    return run


FREE = (
    "sp=ring zero=stage3 collator=packed reference=live generation=vllm_server logger=wandb launcher.nproc=2 "
    "checkpoint.every=1 eval.every=1 run.timeout_seconds=1 data.eval_path=a data.eval_split=a data.workers=1 "
    "train.micro_tokens=1 model.gradient_checkpointing=true model.head_chunk_tokens=1 model.offload_activations=true "
    "model.liger=true model.startup_check=false reward.timeout_seconds=1 reward.sample_timeout_seconds=1 "
    "reward.fallback=1 generation.url=a generation.max_requests=1 peft.merge=true"
)
BOUND = (
    "generation.max_new_tokens=1 generation.temperature=2 generation.top_p=0.5 reference.path=a data.eval_share=0.5 "
    "model.disable_dropout=false peft.r=1 train.seed=1 schedule.warmup=1 sampler.name=a reward.params.a.b=1"
)


def test_the_settings_that_may_change_on_resume_are_those_that_the_manual_lists():
    def changes(overrides):
        old, new = (compose(["data.path=a", "peft=lora", *more]) for more in ([], overrides.split()))
        return Identity.of_config(new).changes_from(Identity.of_config(old))

    assert changes(FREE) == {}
    assert changes(BOUND).keys() == {".".join(text.partition("=")[0].split(".")[:2]) for text in BOUND.split()}


def test_equal_examples_do_not_make_up_for_a_length_that_cuts_episodes():
    old, new = (
        Identity(compose(["data.path=a", "data.max_length=400", *more]).to_dict(), {"data.": "same"})
        for more in ([], ["data.max_length=30"])
    )
    assert list(new.changes_from(old)) == ["data.max_length"]


def test_files_may_move_but_not_change(ranks, llama, tmp_path):
    run = Run(shutil.copytree(llama, tmp_path / "model"), tmp_path / "run")
    run.stop(ranks(1), 1)
    data = shutil.copy(tmp_path / "pairs.jsonl", tmp_path / "moved.jsonl")
    moved = f"model.path='{llama}'", f"data.path='{data}'"

    tiny_model(tmp_path / "model", seed=1, tie_word_embeddings=True)
    with pytest.raises(UserError, match=r"model\.path: its weights have changed"):
        checked_job(run.config(), 1, quiet=True)
    (tmp_path / "pairs.jsonl").write_text("".join(data.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(UserError, match=r"data\.path: its rows or their tokens have changed"):
        checked_job(run.config(moved[0]), 1, quiet=True)
    run.train(ranks(1), *moved)
    assert len(run.lines()) == 6


@pytest.mark.slow
def test_a_branch_goes_on_from_the_checkpoint_in_its_own_folder_and_can_itself_be_resumed(ranks, stopped, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in stopped.folder.rglob("*")}
    origin = f"run.resume_from='{stopped.folder}'"
    unbroken, same = Run(stopped.model, tmp_path / "unbroken"), Run(stopped.model, tmp_path / "same", (origin,))
    unbroken.train(ranks(1), "checkpoint.export_every=3")
    same.stop(ranks(1), 5)
    same.train(ranks(1))
    assert_identical(same, unbroken)

    # With no learning rate and another optimizer, the branch ends with the weights that it took over.
    still = Run(stopped.model, tmp_path / "still", (origin, "optim=sgd", "optim.lr=0", "train.steps=4"))
    still.train(ranks(1))
    assert [line["lr"] for line in still.lines()] == [*(line["lr"] for line in stopped.lines()), 0]
    torch.testing.assert_close(still.weights(), unbroken.weights("exports/step-000003"), rtol=0, atol=0)
    assert {path: path.stat().st_mtime_ns for path in stopped.folder.rglob("*")} == before


@pytest.mark.slow
def test_a_branch_with_other_groups_drops_the_rollouts_that_were_waiting(ranks, llama, tmp_path):
    parent = Run(llama, tmp_path / "parent", (*GRPO, "algo.num_iterations=2", "train.epochs=1"))
    parent.stop(ranks(1), 1)
    overrides = *parent.overrides, f"run.resume_from='{parent.folder}'", "algo.num_generations=2"
    branch = Run(llama, tmp_path / "branch", overrides)
    branch.train(ranks(1))
    steps = [line["step"] for line in branch.lines("rollouts.jsonl")]
    assert steps == [1] * 4 * 3 + [2] * 2 * 2 + [4] * 4 * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.resume_from={folder}", "is inside run.dir"),
        ("run.resume_from={folder} run.dir={new} train.steps=3", "is at step 3, and this run ends at step 3"),
        ("run.resume_from={folder} run.dir={new} peft=lora", "is of another model"),
    ],
)
def test_an_impossible_branch_is_refused(ranks, stopped, tmp_path, overrides, message):
    overrides = overrides.format(folder=stopped.folder, new=tmp_path / "new").split()
    with pytest.raises(UserError, match=message):
        stopped.train(ranks(1), *overrides)


STEERED = """
import numpy as np
from framework.loss import Completions, Terms

def loss(rows: Completions, scales=(1, 1), shift: float = 0):
    kind = np.float32(isinstance(scales, np.ndarray))
    return Terms(loss=-rows.mean_logp, metrics={"given": 0 * rows.mean_logp + float(10 * kind + shift)})

class Once:
    def after_step(self, progress):
        if progress.step == 1:
            progress.set_lr(0.25)
            progress.set_options(scales=np.ones(2), shift=1)
            progress.set_weight("more", 0)
"""


@pytest.mark.slow
def test_what_a_callback_has_set_outlasts_a_resume_and_all_of_a_branch_that_does_not_set_it(ranks, llama, tmp_path):
    (tmp_path / "mine.py").write_text(STEERED)
    for name in ("more", "moved"):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny_rows("completions")))
    own = (
        f"algo.loss='{tmp_path}/mine.py:loss'",
        f"callbacks.names=['{tmp_path}/mine.py:Once']",
        "algo.also.more.loss=sft",
    )
    own += f"algo.also.more.path='{tmp_path}/more.jsonl'", "schedule=constant", "schedule.warmup=0", "train.steps=3"
    run = Run(llama, tmp_path / "run", ("algo=sft", *own))
    run.stop(ranks(1), 1)

    def step_2(name, *changes):
        branch = Run(llama, tmp_path / name, (*run.overrides, f"run.resume_from='{run.folder}'", *changes))
        branch.train(ranks(1))
        return branch.lines()[1]

    first = step_2("a", "optim.weight_decay=0", "algo.params.shift=2")
    second = step_2("b", "optim.lr=0.5", "algo.also.more.weight=2")
    run.train(ranks(1), f"algo.also.more.path='{tmp_path}/moved.jsonl'")
    lines = first, second, (resumed := run.lines()[1])
    assert [(line["lr"], round(line["given"])) for line in lines] == [(0.25, 12), (0.5, 11), (0.25, 11)]
    assert [line["loss"] - resumed["loss"] for line in lines] == pytest.approx(
        [0, 2 * resumed["more/loss"], 0], abs=1e-5
    )
