#!/bin/bash
# Longrein under plain sbatch, from a shell in which its environment is active:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=4:00:00 \
#       launchers/train.sbatch algo=grpo sp=zigzag data.path=prompts.jsonl
#
# Each task is one rank. Five minutes before the time limit the ranks save, and the job is requeued.
#SBATCH --job-name=longrein
#SBATCH --output=longrein-%j.log
#SBATCH --open-mode=append
#SBATCH --signal=USR2@300
#SBATCH --requeue

exec srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} python -m framework "$@"
