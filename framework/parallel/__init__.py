"""Sequence parallelism: one pack's tokens spread over the ranks of an SP group.

- `forest`: which tokens of a pack see which.
- `layout`: which rank owns each token.
- `placement`: the layout that keeps a tree on as few ranks as it can.
- `plan`: the rectangles of queries and keys that are visible between two ranks; `rectangles` finds them.
- `halving`, `tables`: how rectangles become a few kernel calls, none of which has a query or key twice.
- `kernels`: attention over a plan's rectangles.
- `kernel_check`: a fused kernel against the tiled one, on a small tree.
- `exchanges`: how the ranks' keys reach one another's queries.
- `scanning`, `convolution`, `selection`: a recurrence, a convolution and a choice of keys, each along a token's path.
- `variant`: the layout and the exchange that `sp=` chooses.
- `mixer`: the object through which a model's layers use all of these.
- `shard`: a pack, and one rank's share of it.

docs/architecture.md follows one pack through them.
"""
