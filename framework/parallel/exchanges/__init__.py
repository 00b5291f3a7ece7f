"""Exchanges: the ways in which keys meet queries that are on other ranks.

- `base`: the interface, and the autograd function of those that call kernels.
- `ring`: keys and values pass from rank to rank.
- `direct`: each rank is sent only those that its queries see. `transfer` is one message of either.
- `allgather`: every rank gathers them, a few heads at a time.
- `ulysses`, `all_to_all`: ranks trade tokens for heads.
- `ring_flash_attn`: that library in place of ours.
"""
