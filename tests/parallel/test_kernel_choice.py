"""`sp.kernel`. Tensors stay on the CPU here, while the choice believes in a GPU and calls the doubles."""

import sys
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import attention

from framework.cli.compose import compose
from framework.errors import UserError
from framework.parallel import kernels
from framework.parallel.kernels.check import AttentionShape
from framework.parallel.kernels.plain import FusedCpu
from framework.parallel.mesh import Mesh
from framework.training.kernel_choice import best_kernel
from tests.parallel import doubles
from tests.runs import GRPO, Run, assert_identical, on_rank

PLAIN = AttentionShape(torch.bfloat16, 16, 16, group=2)
CAPPED = AttentionShape(torch.bfloat16, 16, 16, group=2, windows=True, soft_caps=True)
CPU = Mesh(torch.device("cpu"))


@contextmanager
def gpu(major):
    def on_cuda(function, first):
        def moved(*arguments):
            parts = arguments[first : first + 2]
            seen = [SimpleNamespace(shape=p.shape, dtype=p.dtype, device=torch.device("cuda")) for p in parts]
            return function(*arguments[:first], *seen, *arguments[first + 2 :])

        return moved

    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(major, 0)),
        mock.patch("framework.parallel.kernels.check.obstacle", on_cuda(kernels.obstacle, 1)),
        mock.patch("framework.parallel.exchanges.kernel_for", on_cuda(kernels.kernel_for, 0)),
        doubles.aten_flash_attention(),
    ):
        yield


@contextmanager
def flash_attn_3():
    """Registers a FlashAttention 3 with PyTorch that leaves the doubles behind the operators."""
    with mock.patch.dict(attention._registry._FLASH_ATTENTION_IMPLS, FA3=mock.Mock):
        yield
        attention.restore_flash_attention_impl(_raise_warn=False)


def choice(setting="auto", shape=PLAIN, mesh=CPU):
    notes = []
    return best_kernel(setting, [shape], mesh, notes.append), notes


@pytest.mark.parametrize(("major", "shape", "expected"), [(9, PLAIN, "flash_attn_3"), (9, CAPPED, "flash_attn_4")])
def test_auto_takes_the_best_kernel_for_the_gpu_and_the_model(major, shape, expected):
    with gpu(major), flash_attn_3(), doubles.flash_attn(), mock.patch.dict(sys.modules), doubles.flash_attn_4():
        assert choice(shape=shape) == (expected, [])
        assert attention.current_flash_attention_impl() == ("FA3" if expected == "flash_attn_3" else None)


def test_a_kernel_that_is_not_installed_is_passed_over_in_silence_unless_it_is_named():
    with gpu(9):
        assert choice() == ("torch", [])
        with pytest.raises(UserError, match=r"sp.kernel=flash_attn_3 is not installed"):
            choice("flash_attn_3")


def test_a_flash_attn_that_does_not_import_is_passed_over_with_a_warning(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("import flash_attn_2_cuda")
    monkeypatch.syspath_prepend(tmp_path)
    with gpu(8):
        kernel, (warning,) = choice()
    assert kernel == "torch"
    assert "flash_attn_2 does not import (ModuleNotFoundError: No module named 'flash_attn_2_cuda')" in warning


def changed_arguments(**changes):
    return "_flash_attn_varlen_forward", lambda real, *given, **named: real(*given, **named | changes)


def last_key_without_gradient(real, *given, **named):
    real(*given, **named)
    given[7][-1] = 0


PLANTED = {
    "no window": changed_arguments(window_size_left=-1),
    "an error": changed_arguments(unknown=1),
    "backward": ("_flash_attn_varlen_backward", last_key_without_gradient),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_wrong_kernel_is_passed_over_by_auto_and_refused_by_name(fault):
    name, wrong = PLANTED[fault]
    with gpu(8), doubles.flash_attn() as module:
        assert choice("flash_attn_2", CAPPED) == ("flash_attn_2", [])
        setattr(module, name, lambda *given, **named: wrong(getattr(doubles, name), *given, **named))
        kernel, (warning,) = choice(shape=CAPPED)
        assert kernel == "tiled"
        assert warning.startswith("warning: the attention kernel flash_attn_2 ")
        with pytest.raises(UserError, match=r"sp.kernel=flash_attn_2 (differs|fails)"):
            choice("flash_attn_2", CAPPED)


def test_a_rejected_flash_attention_3_is_taken_from_behind_the_operators_again():
    def forward(*arguments):
        out, lse = real(*arguments)
        return out * (1.1 if attention.current_flash_attention_impl() else 1), lse

    real = doubles._forward
    with gpu(9), flash_attn_3(), mock.patch.object(doubles, "_forward", forward):
        kernel, (warning,) = choice()
        assert (kernel, attention.current_flash_attention_impl()) == ("torch", None)
        assert "flash_attn_3 differs" in warning


def _with_a_wrong_kernel_on_rank_1():
    mesh = Mesh.build(torch.device("cpu"), 1, 1, timedelta(seconds=120))
    with mock.patch.object(FusedCpu, "backward", (lambda *_: None) if mesh.rank else FusedCpu.backward):
        chosen = choice(mesh=mesh)
    mesh.close()
    return chosen


def test_all_ranks_leave_a_kernel_that_is_wrong_on_one(ranks):
    for kernel, (warning,) in ranks(2).run(_with_a_wrong_kernel_on_rank_1):
        assert kernel == "tiled"
        assert "on rank 1" in warning


def test_rounding_alone_does_not_fail_the_check():
    size = 128
    assert choice(shape=AttentionShape(torch.bfloat16, size, size, 7, windows=True)) == ("torch", [])


def test_a_kernel_cannot_be_named_for_the_library_that_calls_its_own():
    with pytest.raises(UserError, match=r"sp.kernel applies to sp.backend=native"):
        compose(["sp=zigzag", "sp.backend=ring_flash_attn", "sp.kernel=tiled"])


def _with_a_wrong_fused_kernel(config):
    with mock.patch.object(FusedCpu, "forward", return_value=None):
        return on_rank(config, {})


@pytest.mark.slow
def test_a_run_keeps_clear_of_a_rejected_kernel_in_training_scoring_and_generation(ranks, llama, tmp_path):
    settings = (*GRPO, "train.steps=2", "model.startup_check=false")
    planted, tiled = Run(llama, tmp_path / "planted", settings), Run(llama, tmp_path / "tiled", settings)
    ranks(1).run(_with_a_wrong_fused_kernel, planted.config())
    tiled.train(ranks(1), "sp.kernel=tiled")
    assert_identical(planted, tiled)
