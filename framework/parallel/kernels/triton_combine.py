"""`totals.plain_combine` as one Triton kernel, which reads each part once and the total at most once."""

import triton
import triton.language as tl
from torch import Tensor

from framework.parallel.kernels.totals import MOST_PARTS

_NUMBERS = 2048  # of the total, for each program


def combine(
    out: Tensor, base: Tensor | None, lse: Tensor | None, values: list[Tensor], places: list[Tensor], lses: list[Tensor]
) -> None:
    """All but `out` and `base` are contiguous. Those two have one layout, and may be some columns of a wider tensor."""
    rows, heads, size = out.shape
    width = triton.next_power_of_2(size)
    block = max(_NUMBERS // width, 1)
    stride = out.view(rows * heads, size).stride(0)
    # Always as many, so that no pack compiles the kernel again.
    parts = (tuple(given + given[:1] * (MOST_PARTS - len(given))) for given in (values, places, lses))
    grid = (triton.cdiv(rows * heads, block),)
    kernel[grid](out, base, lse, *parts, len(values), rows, stride, heads, size, width, block)


@triton.jit(do_not_specialize=["count", "rows"])
def kernel(  # type: ignore[no-untyped-def]
    out, base, lse, values, places, lses, count, rows, stride,
    heads: tl.constexpr, size: tl.constexpr, width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """A program has `block` vectors, each one head of one row, and no other program touches those."""
    vectors = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    row, head, columns = vectors // heads, vectors % heads, tl.arange(0, width)[None, :]
    inside = (row < rows)[:, None] & (columns < size)
    at = vectors[:, None] * stride + columns
    total = tl.zeros((block, width), tl.float32) if base is None else tl.load(base + at, inside, other=0.0)
    if lse is not None:
        so_far = tl.load(lse + vectors, row < rows, other=0.0)
    for number in tl.static_range(len(values)):
        if number < count:
            place = tl.load(places[number] + row, row < rows, other=-1)
            theirs = place.to(tl.int64) * heads + head
            has = (place >= 0)[:, None] & (columns < size)
            part = tl.load(values[number] + theirs[:, None] * size + columns, has, other=0.0).to(tl.float32)
            if lse is None:
                total += part
            else:
                own = tl.load(lses[number] + theirs, place >= 0, other=float("-inf"))
                top = tl.maximum(so_far, own)
                old, new = tl.exp(so_far - top), tl.exp(own - top)
                total = total * (old / (old + new))[:, None] + part * (new / (old + new))[:, None]
                so_far = top + tl.log(old + new)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)
    if lse is not None:
        tl.debug_barrier()  # other warps may hold copies of these vectors' log-sum-exp, and must have read it
        tl.store(lse + vectors, so_far, row < rows)
