"""What a run will need on GPUs, calculated from the model's config and the data's lengths.

- `shape`: the model's sizes.
- `workload`: the packs that a step is cut into; and `Setup`, which joins them with a shape, the hardware and a layout.
- `memory`: a rank's peak memory in one setup.
- `speed`: its traffic and the step's time; and the FLOPs of a real step, for its metrics.
- `layouts`: the search for the fastest layout that fits some hardware, and advice for a run that does not fit.
"""
