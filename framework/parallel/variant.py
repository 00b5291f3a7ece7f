"""An SP variant is a layout and an exchange."""

from dataclasses import dataclass

from torch import Tensor

from framework.distributed.mesh import Mesh
from framework.parallel.exchanges.allgather import AllGather
from framework.parallel.exchanges.base import Exchange
from framework.parallel.exchanges.direct import Direct
from framework.parallel.exchanges.ring import Ring
from framework.parallel.exchanges.ring_flash_attn import RingFlashAttn
from framework.parallel.exchanges.ulysses import Ulysses
from framework.parallel.forest import Forest
from framework.parallel.kernels import DEFAULT_KERNEL
from framework.parallel.layout import TokenLayout, contiguous, striped, unbroken, zigzag
from framework.parallel.placement import adaptive_layout


@dataclass(frozen=True)
class Variant:
    """The `sp` settings, as the layout and the exchange that they choose for each pack."""

    name: str = "none"
    heads_k_stride: int = 1
    backend: str = "native"
    kernel: str = DEFAULT_KERNEL  # never auto, which start-up resolves
    # For sp=adaptive: a token's cost outside attention, in query-key pairs, and the tokens that a rank has room for.
    pairs_per_token: float = 1.0
    room: int = 0

    def alignment(self, mesh: Mesh) -> int:
        """What the length of each segment must be a multiple of."""
        return 2 * mesh.sp.size if self._uses_library(mesh) else 1

    def layout(self, forest: Forest, mesh: Mesh, predictors: Tensor | None = None, rows: int = 1) -> TokenLayout:
        if self._adapts(mesh) and rows == 1:  # padded rows must all be dealt alike
            return adaptive_layout(forest, mesh.sp.size, predictors, self.pairs_per_token, self.room)
        owner_rule = {"ring": contiguous, "stripe": striped}.get(self.name, zigzag)
        if self.name == "llama3" and self._uses_library(mesh):
            owner_rule = unbroken
        return TokenLayout.of(forest, owner_rule, mesh.ring.size, mesh.ulysses.size, predictors)

    def exchange(self, forest: Forest, layout: TokenLayout, mesh: Mesh) -> Exchange:
        if self._uses_library(mesh):
            return RingFlashAttn(self.name, self.heads_k_stride, forest, mesh)
        if mesh.ulysses.size > 1:
            return Ulysses(forest, layout, mesh, self.kernel)
        if self._adapts(mesh):
            return Direct(forest, layout, mesh.sp, mesh.device, self.kernel)
        if self.name == "llama3" and mesh.sp.size > 1:
            return AllGather(forest, layout, mesh.sp, self.heads_k_stride, mesh.device, self.kernel)
        return Ring(forest, layout.tokens, layout.sizes, mesh.sp, self.kernel)

    def _adapts(self, mesh: Mesh) -> bool:
        return self.name == "adaptive" and mesh.sp.size > 1

    def _uses_library(self, mesh: Mesh) -> bool:
        return self.backend == "ring_flash_attn" and mesh.sp.size > 1
