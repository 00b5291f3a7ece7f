# python -m framework algo=grpo sp=zigzag
#
# ${demo:a,b} in these files is `a` when data.path is not set, on the generated task, and `b` on your own data.
defaults:
  - _self_
  - task: train
  - model: default
  - peft: none
  - data: default
  - sampler: shuffled
  - collator: tree
  - reference: auto
  - teacher: default
  - generation: auto
  - env: none
  - reward: default
  - sp: none
  - zero: stage1
  - optim: adamw
  - schedule: cosine
  - train: default
  - callbacks: default
  - eval: default
  - checkpoint: default
  - logger: none
  - run: default
  - algo: dpo  # after optim, because an algorithm sets its learning rate
  - launcher: torchrun
  - experiment: null  # a recipe that sets several groups at once
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run writes to run.dir and nowhere else.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: multirun  # becomes multirun/sweep-<hash of the command>
    subdir: .
  job:
    name: framework
    chdir: false
  callbacks:  # runs the jobs of -m and of launcher=slurm through Longrein's Hydra launcher
    longrein:
      _target_: framework_launchers.sweep.Sweeps
