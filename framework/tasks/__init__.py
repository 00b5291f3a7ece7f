"""What `task=` chooses: a module for each option.

A task that needs no ranks has `run(config)`. The others have `run_on_rank(job, mesh)`, and may have `is_done(config)`.
"""

import importlib
from types import ModuleType

from framework.config import Config


def task_module(config: Config) -> ModuleType:
    return importlib.import_module(f"framework.tasks.{config.task.name}")
