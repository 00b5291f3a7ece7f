"""Self-contained HTML reports of runs and sweeps.

- `pages`: fills the templates.
- `chart`: lays out their curves.
- `episode`: lays out an episode's messages and tokens.
"""
