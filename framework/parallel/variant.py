"""An SP variant is a layout and an exchange."""

from dataclasses import dataclass

from framework.parallel.allgather import AllGather
from framework.parallel.exchange import Exchange
from framework.parallel.forest import Forest
from framework.parallel.layout import Layout, contiguous, striped, zigzag
from framework.parallel.mesh import Mesh
from framework.parallel.ring import Ring
from framework.parallel.ulysses import Ulysses


@dataclass(frozen=True)
class Variant:
    name: str = "none"
    heads_k_stride: int = 1

    def layout(self, forest: Forest, mesh: Mesh) -> Layout:
        dealing = {"ring": contiguous, "stripe": striped}.get(self.name, zigzag)
        return Layout.of(forest, dealing, mesh.ring.size, mesh.ulysses.size)

    def exchange(self, forest: Forest, layout: Layout, mesh: Mesh) -> Exchange:
        if mesh.ulysses.size > 1:
            return Ulysses(forest, layout, mesh)
        if self.name == "llama3" and mesh.sp.size > 1:
            return AllGather(forest, layout, mesh.sp, self.heads_k_stride, mesh.device)
        return Ring(forest, layout.tokens, layout.sizes, mesh.sp)
