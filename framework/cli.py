"""The command line."""

import os
import sys
import time
from typing import Any, NoReturn

import hydra
from omegaconf import DictConfig

from framework import registry
from framework.compose import CONFIG_MODULE, for_hydra, hydra_errors, prepare_hydra, typed
from framework.config import Config
from framework.errors import RankError, UserError
from framework.quiet import quiet_libraries
from framework.tasks import task_module


def run(config: Config) -> Any:
    """Runs a config as the command line would, and gives the task's result: for training, the last step's metrics."""
    quiet_libraries()
    if "RANK" not in os.environ and config.launcher.nproc is not None:
        config.sp.degrees(config.launcher.nproc * config.launcher.nodes)
    task = task_module(config)
    if hasattr(task, "run"):
        return task.run(config) if os.environ.get("RANK", "0") == "0" else None
    if hasattr(task, "earlier_result") and (result := task.earlier_result(config)) is not None:
        print(f"the run in {config.run_dir} is finished; choose another run.dir to train again", file=sys.stderr)
        return result
    return registry.load("launchers", config.launcher.name, "launcher")(config)


def main() -> None:
    prepare_hydra()
    sys.argv[1:] = for_hydra(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves exceptions to us
    try:
        with hydra_errors():
            hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(_job)()
    except UserError as error:
        _fail(error, 2)
    except RankError as error:
        _fail(error, 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _job(composed: DictConfig) -> Any:
    return run(typed(composed))


def _fail(error: Exception, code: int) -> NoReturn:
    if os.environ.get("RANK", "0") != "0":
        time.sleep(3)  # if rank 0 has met the same mistake, torchrun ends this rank before it repeats the message
    print(f"error: {error}", file=sys.stderr)
    sys.exit(code)
