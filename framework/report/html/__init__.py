"""Self-contained HTML reports of runs and sweeps. Nothing here imports torch.

- `pages`: a run's page, with its samples; and the page of several runs, with means over seeds.
- `diagnosis`: whether a run is learning, and what is in its way.
- `charts`: reads a run's metrics as curves, draws them, and sums up where the time went.
"""
