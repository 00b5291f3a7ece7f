"""What `task=` chooses: a module for each option, and the parts that they share.

- `rendezvous`, `rank`, `preflight`, `unread_keys`: how ranks meet, and what is checked before one runs a task.
- `session`: a task's trainer, with its `loader` and its `evaluation`.
- `loop`, `checkpointer`, `resume`: the training loop, when it saves, and where it starts.

A task that needs no ranks has `run(config)`. The others have `run_on_rank(job, mesh)`, and may have `settings(config)`,
which gives the config that the job is loaded from; `check(job)`, for mistakes that can be found before any weights
load; and `earlier_result(config)`, which is None unless the work is done.
"""

import importlib
from types import ModuleType

from framework.config import Config


def task_module(config: Config) -> ModuleType:
    return importlib.import_module(f"framework.tasks.{config.task.name}")
