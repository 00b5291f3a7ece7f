"""A user's loss gets what its author wrote, or the user is told."""

import pytest

from framework.errors import UserError
from tests.loss.test_objective import checked, own_loss

GRADIENT = "return Terms(-rows.advantages * rows.mean_logp)"


def test_a_default_that_gives_way_to_the_algorithms_is_known(tmp_path):
    loss = own_loss(tmp_path, GRADIENT, "rows: Rollouts, beta=0.04, epsilon=0.5, epsilon_high=None")
    assert checked("algo=grpo", loss).displaced_defaults == {"beta": 0.04, "epsilon": 0.5}
    assert not checked("algo=grpo", loss, "algo.params.beta=0", "algo.epsilon=0.3").displaced_defaults


def test_dr_grpos_own_scaling_is_no_setting_of_the_users(tmp_path):
    loss = own_loss(tmp_path, GRADIENT, "rows: Rollouts", "@needs(advantages=lambda groups: groups.rewards)")
    assert not checked("algo=dr_grpo", loss).displaced_defaults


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
        ("reference=lambda bta: bta != 0", GRADIENT, "takes `bta`, which is no option.*did you mean `beta`"),
        ("reference=lambda beta: 1 / beta", GRADIENT, r"@needs\(reference=...\) failed \(ZeroDivisionError"),
    ],
)
def test_a_mistake_in_a_loss_on_rollouts_is_named_before_training(tmp_path, needs, body, message):
    with pytest.raises(UserError, match=message):
        checked("algo=grpo", own_loss(tmp_path, body, "rows: Rollouts, beta=0.0", f"@needs({needs})"))


def test_a_false_promise_to_sum_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="sums_tokens=True"):
        checked("algo=sft", own_loss(tmp_path, "return Terms(-rows.mean_logp)", decorator="@needs(sums_tokens=True)"))


def test_a_loss_may_be_named_by_its_module():
    assert checked("algo=dpo", "algo.loss=framework_plugins.losses.sft:sft").kind == "completions"
