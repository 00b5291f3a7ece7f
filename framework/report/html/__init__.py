"""Self-contained HTML reports of runs and sweeps.

- `pages`: fills the templates, with a sweep's table and a run's sample rollouts.
- `charts`: reads a run's metrics as curves, draws them, and sums up where the time went.
"""
