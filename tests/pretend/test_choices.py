"""What a run on a GPU says at start-up of its kernels, against what then runs."""

from contextlib import redirect_stderr
from io import StringIO
from unittest import mock

import pytest
import torch

import framework
from framework.errors import UserError
from framework.parallel.kernels.plain import Tiled
from framework.testing import tiny_model, tiny_rows
from framework.training.kernel_choice import tiled_reasons
from tests.model import families

slow = pytest.mark.slow


def _start(model, *words):
    """What start-up says, whether a pass runs attention in tiles, and whether the plan expects that."""
    with (
        redirect_stderr(StringIO()) as said,
        framework.Trainer(f"model.path={model}", "model.startup_check=false", *words) as trainer,
        mock.patch.object(Tiled, "forward", autospec=True, side_effect=Tiled.forward) as tiled,
    ):
        trainer.logprobs(tiny_rows("completions")[:1])
        return said.getvalue(), tiled.called, any(tiled_reasons(trainer.spec.source, trainer.config, torch.bfloat16))


@pytest.mark.parametrize(
    ("family", "settings", "warning"),
    [
        ("llama", {}, None),
        pytest.param("gemma4_text", {"global_head_dim": 512}, "takes heads of size 512, so attention in ", marks=slow),
    ],
)
def test_attention_in_tiles_is_told_with_its_cost(pretended, tmp_path, family, settings, warning):
    model = tiny_model(tmp_path, family, **(families.FAMILIES | families.LONG_FAMILIES)[family] | settings)
    said, tiled, planned = pretended(1).observe(_start, model)[0].result
    assert tiled == planned == ("times slower" in said) == bool(warning)
    assert (warning or "pip install") in said
    assert "attention kernel: torch" in said
    assert "MLPs, norms, " in said


def _without_a_compiler(model):
    with mock.patch("framework.training.kernel_choice.compiler_failure", return_value="no C compiler"):
        with pytest.raises(UserError, match=r"model.fused=true, but torch.compile fails \(no C compiler\); install"):
            _start(model, "model.liger=true")
        return _start(model)[0]


@pytest.mark.slow
def test_without_a_compiler_layers_stay_plain_with_a_warning_unless_the_user_insists(pretended, llama):
    said = pretended(1).observe(_without_a_compiler, llama)[0].result
    assert "warning: torch.compile fails (no C compiler)" in said
    assert "fused layers: none" in said
