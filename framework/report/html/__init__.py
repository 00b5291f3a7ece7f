"""Self-contained HTML reports of runs and sweeps.

- `pages`: fills the templates.
- `curves`: reads a run's metrics, and sorts them into leading charts, topics and constants.
- `chart`: the geometry of one chart.
- `costs`: where the time went, and what sharing saved.
- `ranking`: the figures of a sweep's table, and the best of each.
- `samples`: picks the rollouts to show.
- `episode`: lays out an episode's messages and tokens.
"""
