"""Compiles our kernels for an H100, with no GPU, as attention launches them. It runs outside the interpreter."""

import functools
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from framework.parallel.kernels import triton_combine


def launch(rows, count, merges, first, last):
    """Parts of a total in the `first` or a later pass, which may be the `last` and so give bfloat16."""
    total, lse = torch.empty(rows, 32, 128), torch.empty(rows, 32)
    parts = [total.bfloat16()] * count, [torch.empty(rows, dtype=torch.int32)] * count, [lse] * count * merges
    triton_combine.combine(
        total.bfloat16() if last else total, None if first else total, lse if merges else None, *parts
    )


def main():
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    triton.runtime.driver.set_active(driver)
    kernel, run, compiled = triton_combine.kernel, triton_combine.kernel.run, set()
    kernel.run = functools.wraps(run)(lambda *given, **named: compiled.add(run(*given, **named | {"warmup": True})))
    kinds = [(True, True, False), (True, False, True), (False, True, True), (False, False, False)]
    for kind in kinds:
        for rows, count in [(1, 1), (16, 8), (37, 3)]:
            launch(rows, count, *kind)
    assert len(compiled) == len(kinds), "a pack of another size, or with other calls, compiles the kernel again"
    for each in compiled:
        assert each.asm["cubin"]
        assert ".target sm_90" in each.asm["ptx"]
        assert "ld.global.v4" in each.asm["ptx"], "the parts are not read 16 bytes at a time"


if __name__ == "__main__":
    main()
