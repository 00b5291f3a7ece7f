"""`algo.advantages`, reward shaping, the filter of groups, and losses on whole groups."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from framework.errors import UserError
from framework.tasks.rank import checked_job
from framework.testing import assert_close, tiny_rows, train
from tests import reference
from tests.episodes.test_updates import lines
from tests.online import shapes
from tests.runs import Run

ROWS, GROUP, HERE = tiny_rows("prompts", n=list(range(6))), 4, shapes.__file__
ONE_STEP = f"algo.num_generations={GROUP}", "train.steps=1", "checkpoint.at_end=false"


def logp_of(model, line):
    """The log-probs of each run of sampled tokens in an episode, or of a single turn."""
    if "sequences" not in line:
        return [reference.score(model, line["prompt_ids"], line["completion_ids"]).logp]
    spans = [(branch["ids"], *span) for branch in line["sequences"] for span in branch["trained"]]
    return [reference.score(model, ids[:start], ids[start:end]).logp for ids, start, end in spans]


def on_policy(advantages):
    """GRPO's first step, with each line's tensor of advantages."""

    def loss(policy, _, rows):
        logps = [torch.cat(logp_of(policy, row)) for row in rows]
        return reference.mean((-(p - p.detach()).exp() * a).mean() for p, a in zip(logps, advantages, strict=True)), {}

    return loss


@pytest.mark.slow
def test_a_turns_advantage_reaches_its_tokens_in_whichever_branch(ranks, llama, tmp_path):
    own = "algo=grpo", f"algo.advantages='{HERE}:by_call'", "algo.params.step=0.5", "reward.functions=[]"
    playing = "env=agent", f"env.function='{HERE}:crossing'"
    actual = train(ranks(1), llama, ROWS, tmp_path, *own, *playing, *ONE_STEP)
    rows = reference.read_rollouts(tmp_path / "run", GROUP)[1]
    bases, advantages = reference.Online("grpo").advantages(rows, [0] * len(rows)), []
    for row, base in zip(rows, bases, strict=True):
        sizes = [end - start for branch in row["sequences"] for start, end in branch["trained"]]
        advantages.append(base + 0.5 * torch.tensor([0.0, 2.0, 1.0]).repeat_interleave(torch.tensor(sizes)))
    assert_close(actual, reference.train(reference.load(llama), on_policy(advantages), [rows]))


def test_a_users_shaping_adds_a_part_and_a_users_filter_chooses_the_groups(ranks, llama, tmp_path):
    shaping = f"algo.reward_shaping=['{HERE}:brevity']", "algo.params.per_token=0.01"
    keeping = f"algo.group_filter='{HERE}:above'", "algo.params.least=0.4", "algo.dynamic_sampling_rounds=20"
    (metrics,) = train(ranks(1), llama, ROWS, tmp_path, "algo=grpo", *shaping, *keeping, *ONE_STEP).metrics
    rows = lines(tmp_path)
    for row in rows:
        assert row["rewards"]["brevity"] == pytest.approx(-0.01 * len(row["completion_ids"]))
        assert row["reward"] == pytest.approx(sum(row["rewards"].values()))
    assert metrics["dynamic_sampling/rounds"] > 0
    assert torch.tensor([row["reward"] for row in rows]).view(-1, GROUP).mean(1).min() > 0.4


def best_against_worst(policy, frozen, rows):
    losses = []
    for first in range(0, len(rows), GROUP):
        scored = [row for row in rows[first : first + GROUP] if row["reward"] is not None]
        best, worst = (pick(scored, key=lambda row: row["reward"]) for pick in (max, min))
        won, lost = (
            torch.cat(logp_of(policy, row)).sum() - torch.cat(logp_of(frozen, row)).sum() for row in (best, worst)
        )
        losses.append(-logsigmoid(0.1 * (won - lost)) * (best["reward"] > worst["reward"]))
    return reference.mean(losses), {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"algo=gspo algo.advantages='{HERE}:zero_sum'", "takes one advantage for each sample"),
        (f"algo=grpo algo.advantages='{HERE}:one_short'", "give each sample a value for each token"),
        ("algo=rloo algo.advantages=gdpo", "takes the KL from the rewards"),
        ("algo=dapo algo.reward_shaping=[]", "nothing in algo.reward_shaping reads it"),
        ("algo=dpo algo.loss_type=aot", "would depend on the layout"),
        ("algo=dpo algo.loss_type=hinge algo.label_smoothing=0.1", "is read only by"),
        ("algo=dpo algo.loss_type=exo_pair", "infinite without"),
        ("algo=dpo algo.loss_type=[hinge,sft] algo.loss_weights=[1]", "give one each"),
    ],
)
def test_what_would_be_passed_over_is_refused_at_the_start(llama, tmp_path, settings, message):
    run = Run(llama, tmp_path / "run", ("algo=grpo",) * (not settings.startswith("algo=dpo")))
    run.arguments()
    data = next(tmp_path.glob("*.jsonl"))
    with pytest.raises(UserError, match=message):
        checked_job(run.config(*settings.split(), f"data.path='{data}'"), 1, quiet=True)


def test_a_users_loss_keeps_its_own_default_for_a_key_that_its_algorithm_has_gained(llama, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from framework.loss import *\ndef mine(r: Rollouts, entropy_coef: float = 0.5): return Terms(r.mean_logp)\n"
    )
    run = Run(llama, tmp_path / "run", ("algo=grpo", f"algo.loss='{tmp_path}/mine.py:mine'"))
    for given, used in (((), 0.5), (("+algo.entropy_coef=0",), 0)):
        assert checked_job(run.config(*given), 1, quiet=True).objective.loss.keywords == {"entropy_coef": used}
