"""What a run will need on GPUs, calculated from the model's config and the data's lengths.

- `shape`: the model's sizes.
- `workload`: the packs that a step is dealt into.
- `epoch`: the tokens that an epoch computes, which `task=inspect` reports.
- `setup`: a shape and a workload, with the hardware and a layout.
- `memory`, `speed`: a rank's peak memory, its traffic and the step's time in one layout; `zero` is DeepSpeed's part.
- `flops`: the arithmetic of the packs that a step has trained on, for its metrics.
- `layouts`: the layouts worth trying on some hardware, and the best of them; `table` prints them.
- `advice`: the same estimate for a real run, before it loads weights and after it runs out of memory.
"""
