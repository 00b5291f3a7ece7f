"""Counts the kernel calls of one layer's attention on a tree, and the bytes that move around them. No GPU is needed.

    python -m benchmarks.merging

Forward and backward run on tensors without values, at Llama 3 8B's shape, and the busiest rank is shown. An operator
counts each tensor that it reads or writes once, and an indexed one only the rows that it names. The flash-attention
calls and the messages between ranks are left out, and `combine` is one operator, as it is with Triton. Tiles are those
that the calls launch for a head: of queries in forward, and of keys in backward.
"""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.trial import table
from framework.parallel import exchanges
from framework.parallel.forest import ROOT, Forest, Segment
from framework.parallel.kernels.base import Qkv, Scoring
from framework.parallel.kernels.flash import TorchVarlen
from framework.parallel.mesh import Mesh, RankGroup
from framework.parallel.shard import Variant

_HEADS, _KV_HEADS, _SIZE, _TILE = 32, 8, 128, 128
_META = torch.device("meta")


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = self.moved = self.tiles = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if name == "_flash_attention_forward":
            self.calls += 1
            self.tiles += (len(args[3]) - 1) * -(-args[5] // _TILE)
        elif name == "_flash_attention_backward":
            self.calls += 1
            self.tiles += (len(args[7]) - 1) * -(-args[9] // _TILE)
        elif name in ("index", "index_select"):
            self.moved += 2 * _bytes(result)
        elif name in ("index_put_", "index_add_"):
            self.moved += (2 if name == "index_put_" else 3) * _bytes(args[-1])
        elif name in ("new_zeros", "new_full"):
            self.moved += _bytes(result)
        elif name == "copy_":
            self.moved += _bytes(args)
        elif not operator.is_view and "empty" not in name and name != "_unsafe_view":
            self.moved += _bytes((args, result))
        return result


def _bytes(values: Any) -> int:
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta)


def count(forest: Forest, variant: str, degree: int, rank: int = 0) -> _Counter:
    group = RankGroup(tuple(range(degree)), rank)
    mesh = Mesh(_META, group, sp=group, **{"ulysses" if variant == "ulysses" else "ring": group})
    layout = Variant(variant).layout(forest, mesh)
    exchange = Variant(variant).exchange(forest, layout, mesh)
    q, k, v, grad = (
        torch.empty(layout.sizes[rank], heads, _SIZE, dtype=torch.bfloat16, device=_META, requires_grad=True)
        for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)
    )
    with mock.patch.multiple(exchanges, dist=mock.MagicMock(), kernel_for=lambda *_: TorchVarlen()):
        exchange.attend(Qkv(q, k, v), Scoring(1.0))  # the plans are made once for all layers
        with _Counter() as counter:
            torch.autograd.grad(exchange.attend(Qkv(q, k, v), Scoring(1.0)), (q, k, v), grad)
    return counter


def _forest(shape: Sequence[tuple[int, int]]) -> Forest:
    lengths, parents = zip(*shape, strict=True)
    ends = list(itertools.accumulate(lengths))
    return Forest(tuple(map(Segment, [0, *ends], ends, parents)))


def _groups(count: int, prompt: tuple[int, int], samples: int, sample: tuple[int, int]) -> Forest:
    draw, shape = np.random.default_rng(0), list[tuple[int, int]]()
    for _ in range(count):
        lengths = sorted(draw.integers(*sample, samples).tolist(), reverse=True)
        shape += [(int(draw.integers(*prompt)), ROOT), *((length, len(shape)) for length in lengths)]
    return _forest(shape)


def _episode(turns: int) -> Forest:
    """A trunk of history, and then a twig for each turn's reply with its reasoning, the latest first."""
    draw = np.random.default_rng(0)
    trunk = [(int(draw.integers(200, 1000)), parent) for parent in range(turns)]
    twigs = [(int(draw.integers(500, 1500)), parent) for parent in range(turns, 0, -1)]
    return _forest([(4000, ROOT), *trunk, *twigs])


GROUPS = _groups(4, (4000, 12000), 8, (500, 4000))


def report() -> str:
    packs = {
        "4 prompts of 4k to 12k, each with 8 samples of 500 to 4k": GROUPS,
        "8 prompts of 4k to 20k, each with a pair of 500 to 2k": _groups(8, (4000, 20000), 2, (500, 2000)),
        "A prompt of 4k, and an episode of 64 turns": _episode(64),
    }
    lines = []
    for (name, forest), variant in itertools.product(packs.items(), ("zigzag", "ulysses")):
        ranks = range(8 if variant == "zigzag" else 1)  # those of Ulysses all have one plan
        found = max((count(forest, variant, 8, rank) for rank in ranks), key=lambda found: found.moved)
        lines.append(
            (name, f"{forest.size:,}", variant, str(found.calls), f"{found.moved / 1e9:.1f}", f"{found.tiles:,}")
        )
    return table(("Pack", "Tokens", "On 8 ranks", "Calls", "GB moved", "Tiles"), lines)


if __name__ == "__main__":
    print(report())
