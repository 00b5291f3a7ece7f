"""Extra samples, further losses and callbacks that steer: their mistakes. tests/drawn judges their updates."""

from unittest import mock

import pytest

from framework.errors import UserError
from framework.tasks.rank import checked_job
from framework.testing import tiny_rows
from framework.training.objective import Objective
from tests import reference
from tests.data.vocabularies import write_rows
from tests.runs import GRPO, Run, on_rank

MINE = """
import torch

def expert(row, samples, reward: float | None = None):
    return [{"completion": row["solution"], "tag": "expert", "reward": reward}]

def by_rank(row, samples):
    return [{"completion_ids": [5 + torch.distributed.get_rank()]}]

def short_logps(row, samples):
    return [{"completion_ids": [5, 6], "logps": [-1.0]}]

def misspelt(row, samples):
    return [{"completion_ids": [5], "rewad": 1}]

def right(completions, solution, **_):
    said = [own if isinstance(own, str) else own[0]["content"] for own in completions]
    return [float(own == text) for own, text in zip(said, solution)]

class Stepping:
    def after_step(self, progress):
        progress.trainer.optim_step()

class OnOneRank:
    def after_step(self, progress):
        if progress.rank == 0:
            progress.trainer.sample([{"prompt_ids": [5]}])

class TooLong:
    def after_step(self, progress):
        progress.trainer.sample([{"prompt_ids": [5] * 50}], max_new_tokens=20)

class Probing:
    def after_step(self, progress):
        pair = {"prompt_ids": [5] * 90, "chosen_ids": [6, 7], "rejected_ids": [8]}
        progress.log("margin", progress.trainer.forward([pair], "dpo")["rewards/margins"])
        ((sample,),) = progress.trainer.sample([{"prompt_ids": [5] * 90}], max_new_tokens=7, temperature=0)
        progress.log("sampled", len(sample.ids) if not sample.finished else -1)

class Once:
    def after_step(self, progress):
        if progress.step == 1:
            progress.set_options(beta=0.5)

class NeedingMore:
    def after_step(self, progress):
        progress.set_options(beta=progress.options["beta"] + 0.1)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(("prompt", "chat"), [("what is {}?", True), ("{} is a number and ", False)])
def test_an_experts_text_is_rewarded_and_trained_in_training_alone(ranks, llama, tmp_path, mine, prompt, chat):
    rows = [{"prompt": prompt.format(n), "solution": f"it is {n}"} for n in range(4)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    own = f"data.path='{file}'", f"data.eval_path='{file}'", f"reward.functions=['{mine}:right']", "train.steps=1"
    run = Run(llama, tmp_path / "run", (*GRPO, *own, f"algo.extra_samples='{mine}:expert'"))
    run.train(ranks(2), *["data.chat=true"] * chat)
    lines, (step,) = run.lines("rollouts.jsonl"), run.lines()
    assert [line["reward"] for line in lines] == [0, 0, 0, 1] * 4
    assert [line["advantage"] for line in lines[:4]] == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)
    assert lines[3]["completion_ids"] == [12, 23, 40, 12, 22, 40, 30 + lines[3]["row"], 1]
    assert (3 in lines[3]["prompt_ids"]) == chat  # the template's <turn>
    assert (step["reward"], step["extra_samples/expert/reward"]) == (0, 1)
    assert [line["eval/reward"] for line in run.lines("eval.jsonl")] == [0, 0]


@pytest.mark.slow
def test_a_callback_scores_and_samples_rows_that_are_new_and_longer_than_the_runs(ranks, llama, tmp_path, mine):
    run = Run(llama, tmp_path / "run", ("reference=cached", "train.steps=2", f"callbacks.names=['{mine}:Probing']"))
    run.train(ranks(1))
    pair = {"prompt_ids": [5] * 90, "chosen_ids": [6, 7], "rejected_ids": [8]}
    _, expected = reference.dpo(reference.load(run.folder / "final"), reference.load(llama), [pair])
    assert run.lines()[-1]["margin"] == pytest.approx(expected["rewards/margins"].item(), rel=1e-3)
    assert run.lines()[-1]["sampled"] == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("algo.extra_samples='{}:by_rank'", "different samples on different ranks"),
        ("algo.extra_samples='{}:short_logps'", "on row .*a finite number for each of its 2 trained tokens"),
        ("algo.extra_samples='{}:misspelt'", "did you mean reward"),
        ("callbacks.names=['{}:Stepping']", "`Stepping` called optim_step, but the run takes the steps"),
        ("callbacks.names=['{}:OnOneRank']", "called sample and nothing more in the callback `OnOneRank`"),
        ("callbacks.names=['{}:TooLong']", "may have 70 tokens, and this run's generator was started for .* 58"),
        ("callbacks.names=['{}:NeedingMore']", "needs `reference`, which the run was not set up for"),
    ],
)
def test_a_hooks_mistake_ends_the_run_with_its_cause(ranks, llama, tmp_path, mine, setting, message):
    count = 2 if "rank" in setting.lower() else 1
    with pytest.raises(UserError, match=message):
        Run(llama, tmp_path / "run", (*GRPO, "algo.beta=0", setting.format(mine))).train(ranks(count))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algo.also.grpo.path='{}'", "algo.also.grpo: only the loss of `algo` gets rollouts"),
        ("algo.also.simpo.path='{0}' algo.also.simpo.params.bta=1", "algo.also.simpo.params.bta is not a known key"),
        ("algo.also.ipo.path='{0}' reference=cached", "use reference=live"),
        ("algo.also.reward.path='{0}'", "classifier"),
        ("algo.also.dpo.path='{0}'", "a name that is taken"),
    ],
)
def test_a_further_loss_that_cannot_be_had_is_refused_at_the_start(llama, tmp_path, settings, message):
    file = write_rows(tmp_path / "more.jsonl", tiny_rows("pairs"))
    with pytest.raises(UserError, match=message):
        checked_job(Run(llama, tmp_path / "run").config(*settings.format(file).split()), 1, quiet=True)


@pytest.mark.slow
def test_a_run_whose_further_rows_have_changed_is_another_experiment(ranks, llama, tmp_path):
    file = write_rows(tmp_path / "more.jsonl", tiny_rows("completions"))
    run = Run(llama, tmp_path / "run", (f"algo.also.sft.path='{file}'",))
    run.stop(ranks(1), 1)
    write_rows(tmp_path / "more.jsonl", tiny_rows("completions")[1:])
    with pytest.raises(UserError, match=r"algo\.also: its rows or their tokens have changed"):
        run.train(ranks(1))


def _betas_loaded(config):
    with mock.patch.object(Objective, "load", wraps=Objective.load) as load:
        on_rank(config, {})
    return [call.args[0].params.get("beta") for call in load.call_args_list]


def test_an_option_that_a_callback_has_set_does_not_load_the_loss_in_each_later_step(ranks, llama, tmp_path, mine):
    run = Run(llama, tmp_path / "run", ("algo=simpo", "train.steps=5", f"callbacks.names=['{mine}:Once']"))
    assert ranks(1).run(_betas_loaded, run.config())[0].count(0.5) == 2  # to check it, and to train by it
    betas = [line["rewards/chosen"] / line["logps/chosen"] for line in run.lines()]
    assert betas == pytest.approx([2.0, 0.5, 0.5, 0.5, 0.5])
