"""Compares a fused kernel with the tiled one, forward and backward, on a small tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.parallel.exchanges import Ring, split_kv
from framework.parallel.forest import Forest, Segment
from framework.parallel.kernels import obstacle
from framework.parallel.kernels.base import Scoring
from framework.parallel.mesh import RankGroup, to_device

# A prompt that is longer than a kernel's block, three continuations, of which one is a lone token, and a stranger.
_TREE = Forest((Segment(0, 150), Segment(150, 221, 0), Segment(221, 222, 0), Segment(222, 255, 0), Segment(255, 264)))
# A model's own window and cap would change nothing on so few tokens and such small scores.
_WINDOW, _SOFTCAP = 37, 2.0
# The error's norm as a share of the result's. One token's may be four times as large.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-6}
_RESULTS = "output", "queries' gradient", "keys' gradient", "values' gradient"


@dataclass(frozen=True)
class AttentionShape:
    """What a model asks of a kernel."""

    dtype: torch.dtype
    size: int  # of a head's queries and keys
    value_size: int
    group: int  # query heads for each KV head
    windows: bool = False
    soft_caps: bool = False

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "AttentionShape":
        """From a transformers text config."""

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        heads = config.num_attention_heads
        size = setting("qk_head_dim") or setting("head_dim") or config.hidden_size // heads
        group = heads // (setting("num_key_value_heads") or heads)
        windows, soft_caps = bool(setting("sliding_window")), bool(setting("attn_logit_softcapping"))
        return cls(dtype, size, setting("v_head_dim") or size, group, windows, soft_caps)

    def obstacle(self, kernel: str, device: torch.device) -> str | None:
        """Why the fused kernel does not take such attention on this device, if it does not."""
        q, v = (torch.empty(0, 1, size, dtype=self.dtype, device=device) for size in (self.size, self.value_size))
        return obstacle(kernel, q, v, next(self._scorings()))

    def mismatch(self, kernel: str, device: torch.device) -> str | None:
        """How the kernel's results differ from the tiled kernel's, if by more than rounding."""
        generator, limit = torch.Generator().manual_seed(0), _TOLERANCE[self.dtype]
        shapes = (2 * self.group, self.size), (2, self.size + self.value_size), (2 * self.group, self.value_size)
        q, kv, grad = (
            to_device(torch.randn(_TREE.size, *shape, generator=generator).to(self.dtype), device) for shape in shapes
        )
        for scoring in self._scorings():
            ours, tiled = (_results(name, q, kv, grad, scoring) for name in (kernel, "tiled"))
            for what, actual, expected in zip(_RESULTS, ours, tiled, strict=True):
                errors, sizes = (actual - expected).norm(dim=1), expected.norm(dim=1)
                whole = float(errors.norm() / sizes.norm())
                worst = float((errors / sizes.clamp(min=sizes.mean())).max())
                if not (whole <= limit and worst <= 4 * limit):
                    return f"its {what} is off by {whole:.2g}, and by {worst:.2g} at one token"
        return None

    def _scorings(self) -> Iterator[Scoring]:
        for window in (None, _WINDOW) if self.windows else (None,):
            yield Scoring(1.5 * self.size**-0.5, window, _SOFTCAP if self.soft_caps else None)  # not the default scale


@torch.enable_grad()
def _results(kernel: str, q: Tensor, kv: Tensor, grad: Tensor, scoring: Scoring) -> list[Tensor]:
    """The output and the three gradients, each [tokens, numbers]. Keys and values are strided, as in a ring."""
    qkv = split_kv(q.detach().requires_grad_(), kv.detach().requires_grad_())
    out = Ring(_TREE, [torch.arange(_TREE.size)], [_TREE.size], RankGroup(), kernel).attend(qkv, scoring)
    return [part.detach().float().flatten(1) for part in (out, *torch.autograd.grad(out, qkv, grad))]
