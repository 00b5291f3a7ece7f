"""Each loss, with its options, metrics and evaluation, against the reference's reading of its paper.

One rank is enough, since losses never see ranks; `tests/drawn` has the layouts. A step still has several
packs, so that a loss which averages over its own pack fails.
"""

import math

import pytest

from tests import reference
from tests.parity import check

PACKS = "train.micro_tokens=40"
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5, "ipo": 1 / (4 * 0.1**2)}
DRAWN = "sft", "orpo", "dr_grpo"  # which the drawn array runs at their defaults
OPTIONS = {
    "sft": {"completion_only_loss": False},
    "dpo": {"beta": 0.3, "label_smoothing": 0.2, "rpo_alpha": 0.7},
    "ipo": {"beta": 2.0},
    "cpo": {"beta": 0.05, "label_smoothing": 0.2, "cpo_alpha": 0.3},
    "simpo": {"beta": 1.5, "simpo_gamma": 1.1, "label_smoothing": 0.1, "cpo_alpha": 0.4},
    "orpo": {"beta": 0.7},
    "kto": {"beta": 0.3, "desirable_weight": 1.7, "undesirable_weight": 0.6},
    "grpo": {
        "beta": 0.5,
        "epsilon": 0.1,
        "epsilon_high": 0.05,
        "use_bias_correction_kl": True,
        "scale_rewards": "batch",
    },
    "gspo": {"beta": 0.5, "epsilon": 0.1, "epsilon_high": 0.15, "mask_truncated_completions": True},
    "dapo": {"beta": 0.3, "epsilon": 0.05, "mask_truncated_completions": False, "scale_rewards": "none"},
    "dr_grpo": {"beta": 0.3, "epsilon": 0.01, "scale_rewards": "group"},
    "rloo": {"beta": 0.2, "epsilon": 0.6, "epsilon_high": 2.0, "normalize_advantages": True},
}


@pytest.mark.parametrize("algo", [name for name in (*reference.OFFLINE, *reference.ONLINE) if name not in DRAWN])
def test_every_objective_logs_evaluates_and_updates_as_the_reference(ranks, llama, tmp_path, algo):
    lr = {"ipo": 0.002, "rloo": 0.01}.get(algo, 0.05)
    actual, _ = check(ranks(1), llama, tmp_path, algo, PACKS, lr=lr, evaluate=True)
    if algo in FIRST_LOSS:
        assert actual.metrics[0]["loss"] == pytest.approx(FIRST_LOSS[algo], rel=1e-5)


@pytest.mark.parametrize("algo", OPTIONS)
def test_options_given_on_the_command_line_mean_what_the_papers_say(ranks, llama, tmp_path, algo):
    check(ranks(1), llama, tmp_path, algo, "train.micro_tokens=20", OPTIONS[algo])
