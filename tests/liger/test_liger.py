from unittest import mock

import numpy as np
import pytest
import triton
import triton.language as tl
from liger_kernel.ops import rms_norm, swiglu
from triton.runtime import interpreter

from tests.model import families
from tests.parity import check

KERNELS = (rms_norm, "rms_norm_backward"), (swiglu, "swiglu_backward")


@triton.jit
def rsqrt(x):
    """Liger takes it from CUDA's library, which the interpreter lacks."""
    return tl.rsqrt(x)


def as_compiled(argument, convert=interpreter._implicit_cvt):
    """A compiled kernel gets a float as a tensor, and the interpreter would leave it a float."""
    if not isinstance(argument, float):
        return convert(argument)
    return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)


def watch():
    rms_norm.rsqrt, interpreter._implicit_cvt = rsqrt, as_compiled
    for module, name in KERNELS:
        setattr(module, name, mock.Mock(wraps=getattr(module, name)))


def calls():
    return [getattr(module, name).call_count for module, name in KERNELS]


@pytest.mark.parametrize(
    ("family", "gated", "lora"),
    [
        ("llama", True, True),
        ("granite", True, False),
        ("mistral", True, False),
        ("mixtral", False, False),
        ("phi3", False, False),
        ("qwen2", True, False),
        ("qwen3", True, False),
        ("qwen3_moe", False, False),
        ("gemma2", False, False),
        ("gemma3_text", False, False),
        ("qwen3_5_text", True, False),
        ("qwen3_next", True, False),
    ],
)
def test_the_update_with_ligers_kernels_is_the_stock_models(ranks, tmp_path, family, gated, lora):
    model, two = families.build(family, tmp_path / "model"), ranks(2)
    rows = [{"prompt_ids": [5, 6, 7, n], "completion_ids": [9, n]} for n in range(10, 15)]
    two.run(watch)
    layout = "model.liger=true sp=zigzag zero=stage3 model.gradient_checkpointing=true"
    check(two, model, tmp_path, "sft", layout, rows=rows, lora=lora)
    for norms, mlps in two.run(calls):
        assert norms > 0
        assert (mlps > 0) == gated
