"""The one training loop, and what assembles, checks, saves and resumes it.

- `preflight`, `loss_check`, `lag_check`, `size_check`: the checks that need no weights.
- `kernel_choice`: the attention kernel that works on every rank.
- `session`, `models`: load the policy, the reference and teachers, and put a rank's parts together.
- `loop`, `evaluation`: take the steps, and evaluate between them.
- `meter`: what a step costs, and a profiler's trace of it.
- `callbacks`: what a user adds to the loop.
- `loop_state`, `feed_state`: what the loop carries from step to step, and how a feed's state is stored.
- `checkpointer`, `resume`: when that is saved, and which checkpoint a run starts from.
- `inputs`: whether a finished run's data and model are still what it was trained on.
"""
