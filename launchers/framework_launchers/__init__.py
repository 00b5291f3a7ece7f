"""Starts a run's ranks, on this machine or through SLURM, and runs sweeps.

- `torchrun`: `launcher=torchrun`, which starts ranks on this machine, or joins those that torchrun or srun has started;
- `slurm`: `launcher=slurm`, which queues jobs and waits for them. A queued task joins its ranks as `torchrun` does;
- `sweep`: checks a sweep's jobs, gives each a folder, runs or queues them, and reports on them. Hydra's sweeper reaches
  it through `hydra_plugins.longrein_launcher`, as does a single run that is to be queued.

These are the other half of the command line, so unlike the built-in plugins they use the core's private modules.
"""
