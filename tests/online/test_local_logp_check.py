"""`generation=local` has its first log-probs compared with the trainer's, as other back ends do."""

from unittest import mock

import pytest

from framework.errors import UserError
from framework_plugins.generation.local import decoding
from tests.runs import GRPO, Run, assert_identical, on_rank

SHORT = (*GRPO, "train.steps=2")


def _with_wrong_scores(config):
    attention = decoding.masked_attention
    with mock.patch.object(decoding, "masked_attention", lambda q, *others: attention(-30 * q, *others)):
        return on_rank(config, {})


def _unchecked(config):
    with mock.patch("framework_plugins.generation.local.allowed_gap", return_value=None):
        return on_rank(config, {})


def test_wrong_decoding_stops_the_run_unless_the_limit_is_raised(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", SHORT)
    with pytest.raises(UserError, match="log-probs differ from the trainer's"):
        ranks(1).run(_with_wrong_scores, run.config())
    ranks(1).run(_with_wrong_scores, run.config("generation.max_logp_gap=100"))
    assert len(run.lines()) == 2


@pytest.mark.parametrize("peft", ["lora", pytest.param("qlora", marks=pytest.mark.slow)])
def test_the_check_changes_nothing_under_dropout_and_top_p(ranks, llama, tmp_path, peft):
    settings = (*SHORT, f"peft={peft}", "peft.dropout=0.3", "model.disable_dropout=false", "generation.top_p=0.7")
    checked, unchecked = (Run(llama, tmp_path / name, settings) for name in ("checked", "unchecked"))
    checked.train(ranks(1))
    ranks(1).run(_unchecked, unchecked.config())
    assert_identical(checked, unchecked)
