"""The command line: `main` composes a config with Hydra, and `run` hands it to a task or a launcher.

- `compose`: from the command's words and a user's file to the typed `Config`, with Hydra's errors reworded.
- `objects`: the data sets and reward functions that `framework.run` takes as Python objects.
- `stored_runs`: the folder in which a command has begun, and the settings that `run.resume_from` brings.

Nothing here imports torch, so a mistake in the settings is reported at once.
"""

import io
import os
import re
import ssl
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from framework.cli.compose import CONFIG_MODULE, config_groups, for_hydra, hydra_errors, placed, prepare_hydra, typed
from framework.config import Config, registry
from framework.data.read.raw_row import is_hub_id
from framework.errors import RankError, Stopped, UserError
from framework.report.rank_log import Failure
from framework.system.libraries import quiet_libraries
from framework.system.process import RankEnv, is_first, spare_full_collections
from framework.system.redaction import texts_in
from framework.system.terminal import outliving_the_terminal, say
from framework.tasks import task_module

_HUB_SECONDS = 10
_HELP = """\
Longrein post-trains language models on long sequences.

usage: python -m framework [-m] [FILE.yaml] [GROUP=OPTION ...] [GROUP.KEY=VALUE ...]

Examples:
  python -m framework algo=grpo sp=zigzag
  python -m framework algo=dpo model.path=Qwen/Qwen3-8B data.path=pairs.jsonl sp=zigzag zero=stage3
  python -m framework -m algo=dpo,simpo data.path=pairs.jsonl launcher=slurm launcher.nodes=2 launcher.nproc=8

Groups, and their options with the default first:
{groups}

Flags:
  -m, --multirun    run each combination of the values that commas separate
  --cfg job         show every key and its value, and run nothing
  -sc install=bash  tab completion, as in eval "$(framework -sc install=bash)"
  --hydra-help      show Hydra's other flags

The same command again resumes a run. Exit codes: 2 for a mistake in the settings or data, 1 for a failure, and 128 plus
the signal's number after a stop."""


@outliving_the_terminal()
def run(config: Config) -> Any:
    """Runs a config as the command line would, and gives the task's result: for training, each metric's last value."""
    first, task = prepare_process(config), task_module(config)
    if hasattr(task, "run"):
        return task.run(config) if first else None
    if hasattr(task, "earlier_result") and (result := task.earlier_result(config)) is not None:
        if first:
            say(f"the run in {config.run_dir} is finished; choose another run.dir to train again")
        return result
    return registry.load("launchers", config.launcher.name, "launcher")(config)


def prepare_process(config: Config) -> bool:
    """Readies this process for a task or a trainer, and gives whether it is the one that speaks for all ranks."""
    quiet_libraries()
    registry.forget_edited_files()
    try:
        tempfile.gettempdir()  # or importing torch's libraries would end in a traceback
    except OSError as error:
        raise UserError(f"{error.strerror}; make room there, or set TMPDIR to another folder") from error
    # torch then asks for huge pages for large host tensors, whose page faults slow a step on a CPU.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Packs of changing size would fragment a GPU's fixed segments. vLLM's tensor parallelism shares those by IPC.
    if not os.environ.get("PYTORCH_ALLOC_CONF") and config.generation.options.get("tensor_parallel_size", 1) == 1:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    first = is_first()
    if config.task.name not in ("prepare", "cache", "report") and go_offline_without_network(config) and first:
        say("the hub does not answer, so only what is in its cache is used; task=prepare fills that")
    return first


def main() -> None:
    """The entry point of `python -m framework` and of the `framework` command."""
    spare_full_collections()
    prepare_hydra()
    if {"-h", "--help"} & set(sys.argv[1:]):
        groups = (f"  {group:<12}{', '.join(options)}" for group, options in config_groups().items())
        print(_HELP.format(groups="\n".join(groups)))
        return
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves exceptions to us
    hydra_main = hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(_job)
    if {"-sc", "--shell-completion"} & set(sys.argv) and any(word.startswith("query=") for word in sys.argv):
        _print_completions(hydra_main)
        return
    with exits():
        sys.argv[1:] = for_hydra(sys.argv[1:])
        if re.search(r" (--cfg|-c)[ =]job\b", " ".join(sys.argv)):
            sys.argv.append("--resolve")  # values, and not ${demo:...}
        hydra_main()


@contextmanager
def exits(leave: Callable[[int], NoReturn] = sys.exit) -> Iterator[None]:
    """Turns each way of ending early into one message and an exit code."""
    rank_env = None
    with outliving_the_terminal():
        try:
            rank_env = RankEnv.find()
            with hydra_errors():
                yield
        except (UserError, RankError) as error:
            if rank_env and rank_env.rank:
                # If a lower rank has met the same mistake, its exit ends this one before the message is repeated.
                time.sleep(5 + 2 * min(rank_env.local_rank, 8))
            failure = Failure(str(error), isinstance(error, UserError))
            failure.show()
            leave(failure.code)
        except Stopped as stop:
            if rank_env and rank_env.rank:
                leave(0)  # anything else would have rank 0 killed while it puts the job back in the queue
            say(str(stop))
            leave(128 + stop.signal)
        except KeyboardInterrupt:
            leave(130)


def _job(composed: DictConfig) -> None:
    """Hydra's task function for a single run; a sweep's jobs start from `framework_launchers.sweep`.

    Errors are handled in here, because Hydra would add a line of its own to them.
    """
    with exits():
        run(placed(typed(composed), HydraConfig.get()))


def _print_completions(hydra_main: Callable[[], None]) -> None:
    """Prints what may end the shell's line, or nothing if the line has a mistake.

    The completion is Hydra's, but this knows a user's file, and hides what options are built from, as `algo=_loss`.
    """
    *before, last = re.split(r"\s+", os.environ.get("COMP_LINE", ""))
    # Only files and options decide which keys exist, and Hydra cannot read the shell's quotes around other words.
    choices = [word for word in before if re.fullmatch(r"\w+=\w+|[^=]*\.ya?ml", word)]
    with suppress(UserError), hydra_errors():
        os.environ["COMP_LINE"] = " ".join(["framework", *for_hydra(choices), last])
        with redirect_stdout(io.StringIO()) as printed:
            hydra_main()
        print("\n".join(word for word in printed.getvalue().split() if "=_" not in word))


def go_offline_without_network(config: Config) -> bool:
    """Asks the hub once, if the run needs it. Gives whether that has turned HF_HUB_OFFLINE on.

    On a node with no network, the hub's client would retry each file for minutes before it turned to its cache.
    """
    if "HF_HUB_OFFLINE" in os.environ or not _names_the_hub(config) or _hub_answers():
        return False
    os.environ["HF_HUB_OFFLINE"] = "1"
    if (constants := sys.modules.get("huggingface_hub.constants")) is not None:  # it reads the variable on import
        vars(constants)["HF_HUB_OFFLINE"] = True
    return True


def _names_the_hub(config: Config) -> bool:
    """Whether any model or data set of the run is given as a hub id."""
    # Asking a plugin for its `model_options` would import it, and torch with it. So an option `path` stands in.
    places = re.compile(r".*\.(path|eval_path|chat_template)|(teacher\.path|data\.eval_path)\.[^.]+")
    names = (text for text, keys in texts_in(config.to_dict()) if places.fullmatch(".".join(keys)))
    return any(is_hub_id(name.partition("@")[0]) for name in names if name != "policy")


def _hub_answers() -> bool:
    """Whether the hub can be reached. A refusal or a bad certificate counts: those are for the client to report."""
    try:
        request = urllib.request.Request(os.environ.get("HF_ENDPOINT", "https://huggingface.co"), method="HEAD")
        urllib.request.urlopen(request, timeout=_HUB_SECONDS).close()
    except (urllib.error.HTTPError, ValueError):
        return True
    except OSError as error:
        return isinstance(getattr(error, "reason", None), ssl.SSLError)
    return True
