"""Starts a run's ranks, on this machine or through SLURM, and runs sweeps.

The two launchers, which `launcher=` chooses:

- `torchrun`: starts ranks on this machine, or joins those that torchrun or srun has started;
- `slurm`: turns the keys of `launcher` into submitit's settings. A queued task then joins its ranks as `torchrun` does.

What they stand on:

- `children`: the processes of the ranks that `torchrun` starts;
- `scheduler`: SLURM's commands.

A sweep, or any queued run, goes from Hydra's sweeper through `hydra_plugins.longrein_launcher` to:

- `sweep`: checks the jobs, gives each a folder, and reports on them;
- `submission`: queues jobs through submitit, and waits for them;
- `runner`: runs one job.
"""
