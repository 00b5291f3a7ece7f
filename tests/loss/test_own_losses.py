"""A user's loss gets what its author wrote, or the user is told."""

import pytest

from framework.errors import UserError
from tests.loss.test_objective import checked, own_loss

GRADIENT = "return Terms(-rows.advantages * rows.mean_logp)"


@pytest.mark.parametrize(
    ("needs", "body", "message"),
    [
        (
            "advantages=lambda g: (g.rewards.argsort().argsort() - 3.5).div(3.5).trunc()",
            "won, lost = (rows.sum_logp[rows.advantages == sign] for sign in (1, -1))\n"
            "return Terms(Term((lost - won).sigmoid(), 'sequences'))",
            "cut into packs",
        ),
        ("advantages=lambda g: g.rewards.mean(1)", GRADIENT, r"gave shape \[3\] for rewards of shape \[3, 8\]"),
        ("reference=lambda beta: 1 / beta", GRADIENT, r"@needs\(reference=...\) failed \(ZeroDivisionError"),
        ("reference=lambda bta: bta != 0", GRADIENT, "no option of the loss: bta .*did you mean beta"),
    ],
)
def test_a_mistake_in_a_loss_on_rollouts_is_named_before_training(tmp_path, needs, body, message):
    with pytest.raises(UserError, match=message):
        checked("algo=grpo", own_loss(tmp_path, body, "rows: Rollouts, beta=0.0", f"@needs({needs})"))


def test_a_false_promise_to_sum_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="sums_tokens=True"):
        checked("algo=sft", own_loss(tmp_path, "return Terms(-rows.mean_logp)", decorator="@needs(sums_tokens=True)"))
