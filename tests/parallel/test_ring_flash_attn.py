"""Whole runs on the real ring-flash-attn, over the double of flash-attn."""

import pytest

from framework.errors import UserError
from framework.testing import assert_close, tiny_model, train
from tests.parallel import doubles
from tests.parity import rows_for

BACKEND = "sp.backend=ring_flash_attn", "model.dtype=bfloat16"


def _with_the_double(function, config):
    with doubles.flash_attn():
        doubles.CALLS.clear()
        function(config)
        assert {"forward", "backward"} <= set(doubles.CALLS)


class _OnTheDouble:
    def __init__(self, ranks):
        self.ranks = ranks

    def run(self, function, config):
        return self.ranks.run(_with_the_double, function, config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "layout"),
    [
        (2, "sp=zigzag collator=packed zero=stage3 train.micro_tokens=30"),
        (2, "sp=stripe collator=padded"),
        (3, "sp=llama3 collator=packed"),
    ],
)
def test_a_step_is_the_native_one_to_the_rounding_of_bfloat16(ranks, llama, tmp_path, count, layout):
    # One large step, so that the change stands far above the rounding of the saved weights.
    rows, step = rows_for("sft"), ("algo=sft", "train.steps=1", "train.batch_size=5", "optim.lr=30")
    expected = train(ranks(1), llama, rows, tmp_path / "native", *step)
    assert_close(
        train(_OnTheDouble(ranks(count)), llama, rows, tmp_path, *step, *BACKEND, *layout.split()), expected, 2**-4
    )


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("sp=ulysses collator=packed", "has no sp=ulysses"),
        ("sp=zigzag", "cannot run collator=tree; use collator=packed or padded"),
        ("sp=zigzag collator=packed model.dtype=float32", "needs 16-bit attention"),
        ("sp=zigzag collator=packed", "has no sliding windows"),
    ],
)
def test_what_the_library_cannot_do_is_refused(ranks, tmp_path, layout, message):
    model = tiny_model(tmp_path / "model", "mistral", sliding_window=5)
    with pytest.raises(UserError, match=message):
        train(_OnTheDouble(ranks(2)), model, rows_for("dpo"), tmp_path, *BACKEND, *layout.split())
