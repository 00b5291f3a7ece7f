"""`generation=local` has its first log-probs compared with the trainer's, as other back ends do."""

from unittest import mock

import pytest

from framework.errors import UserError
from framework.online.local.generator import LocalGenerator
from tests.runs import GRPO, Run, assert_identical, on_rank

SHORT = (*GRPO, "train.steps=1")


def _without_the_adapter(config):
    """Generates from the base model, as an engine that drops the adapters that it is sent."""
    generate = LocalGenerator.generate

    def from_the_base(self, *arguments):
        with self.policy.adapter.as_started():
            return generate(self, *arguments)

    with mock.patch.object(LocalGenerator, "generate", from_the_base):
        return on_rank(config, {})


@pytest.mark.slow
def test_a_generator_that_drops_the_adapter_is_found_out_once_the_adapter_has_moved(ranks, llama, tmp_path):
    run = Run(llama, tmp_path / "run", (*GRPO, "train.steps=4", "peft=lora", "optim.lr=0.1", "schedule.warmup=1"))
    with pytest.raises(UserError, match="log-probs differ from the trainer's"):
        ranks(1).run(_without_the_adapter, run.config())
    assert sum(line["lr"] > 0 for line in run.lines()) == 1


def _unchecked(config):
    with mock.patch("framework.online.local.generator.allowed_gap", return_value=None):
        return on_rank(config, {})


@pytest.mark.slow
def test_the_check_changes_nothing_under_dropout_and_top_p(ranks, llama, tmp_path):
    settings = (*SHORT, "peft=lora", "peft.dropout=0.3", "model.disable_dropout=false", "generation.top_p=0.7")
    checked, unchecked = (Run(llama, tmp_path / name, settings) for name in ("checked", "unchecked"))
    checked.train(ranks(1))
    ranks(1).run(_unchecked, unchecked.config())
    assert_identical(checked, unchecked)
