"""At start-up, a tiny pack must give what the model's own forward pass gives. This is what catches unknown families."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from framework.errors import UserError, first_line
from framework.model.attention import as_stock
from framework.model.policy import Policy
from framework.parallel.forest import Forest, Segment
from framework.parallel.mesh import Mesh
from framework.parallel.shard import Pack, Shard
from framework.parallel.variant import Variant

# A document, and then a prompt with two continuations. The last is the one that follows tokens it must not see.
_FOREST = Forest((Segment(0, 5), Segment(5, 12), Segment(12, 16, 1), Segment(16, 22, 1)))
_PATH = (*range(5, 12), *range(16, 22))
_WINDOW = 3
# The root mean square of a token's differences in log-probs, as a share of the spread of the logits.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.15}
_IF_ROUNDING = ". If it passes with model.dtype=float32, this is rounding: set model.startup_check=false"


def check_against_stock(policy: Policy) -> None:
    config, device = policy.source.text_config, policy.mesh.device
    ids = torch.randint(min(config.vocab_size, 4096), (_FOREST.size,), generator=torch.Generator().manual_seed(0))
    path = torch.tensor(_PATH)
    pack = Pack(ids, _FOREST.positions(torch.arange(_FOREST.size)), _FOREST, path, path)
    shard = Shard.of(pack, Variant(), Mesh(device))
    name = f"{policy.source.key}: `{policy.source.config.model_type}`"
    remedy = "use a family listed in docs/parallelism.md, or describe this one in a model plugin"

    with policy.frozen(), _short_windows(policy.scorer.model):
        try:
            ours = policy.forward(shard.ids, shard.positions, shard.mixer, shard.predictors)
        except (TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{name} cannot run a pack ({first_line(error)}); {remedy}") from error
        with as_stock(policy.scorer.model):
            stock = policy.forward(ids[path][None].to(device), None, None, torch.arange(len(path), device=device))

    difference = _difference(ours, stock, policy.dtype, routed=bool(getattr(config, "num_experts_per_tok", None)))
    if not difference <= _TOLERANCE[policy.dtype]:
        raise UserError(
            f"{name} gives other logits in a pack than on its own (off by {difference:.2g} of their spread), so it "
            f"mixes tokens or shapes logits in a way that is not handled; {remedy}"
            + ("" if policy.dtype == torch.float32 else _IF_ROUNDING)
        )


def _difference(ours: Tensor, stock: Tensor, dtype: torch.dtype, routed: bool) -> float:
    """The worst token's. In bfloat16 the mean, or the median where rounding can send a token to another expert."""
    squares = (ours.log_softmax(1) - stock.log_softmax(1)).square().mean(1)
    square = squares.max() if dtype == torch.float32 else squares.median() if routed else squares.mean()
    return float(square.sqrt() / stock.std(1).mean().clamp(min=1e-6))


@contextmanager
def _short_windows(model: Any) -> Iterator[None]:
    """A real window is far longer than the pack. A model that applies it only through its mask would pass unseen."""
    owners = [model.config.get_text_config(), *model.modules()]
    windows = [(owner, window) for owner in owners if (window := vars(owner).get("sliding_window"))]
    for owner, _ in windows:
        owner.sliding_window = _WINDOW
    try:
        yield
    finally:
        for owner, window in windows:
            owner.sliding_window = window
