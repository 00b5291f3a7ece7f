"""What turns gradients into an update.

- `deepspeed`: the engine, which accumulates, reduces, clips and steps under any ZeRO stage.
- `fetching`: how ZeRO-3 prefetches and releases weights.
- `partition`: which elements of each parameter a rank holds, for checkpoints.
- `optimizer`, `schedule`: the torch optimizer, and the learning rate of each step.
- `optimizer_check`, `whole_matrices`: whether an optimizer works on shards, and the step of one that needs matrices.
"""
