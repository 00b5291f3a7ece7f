"""Sequence parallelism: one pack's tokens spread over the ranks of an SP group.

- `mesh`: the ranks and their groups.
- `forest`: which tokens of a pack see which.
- `layout`: which rank owns each token.
- `plan`, `rectangles`: the pairs of queries and keys that two ranks share, as the rectangles of a few kernel calls.
- `kernels`: attention over a plan's rectangles.
- `exchanges`: how the ranks' keys reach one another's queries; `ring_flash_attn` is that library in place of ours.
- `recurrence`, `selection`: a recurrence, a convolution and a choice of keys, each along a token's path.
- `mixer`: the object through which a model's layers use all of these.
- `shard`: a pack, one rank's share of it, and the layout and exchange that `sp=` chooses.

docs/architecture.md follows one pack through them.
"""
