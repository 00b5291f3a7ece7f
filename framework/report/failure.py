"""Puts what ended a rank into words."""

import re
import shlex
import traceback
from contextlib import suppress
from dataclasses import dataclass

from framework.config import Config
from framework.errors import RankError, UserError, first_line
from framework.hooks import plugin_memory_keys
from framework.system.redaction import redacted, secret_values, without
from framework.system.terminal import say

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", re.IGNORECASE)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|collective operation timeout|wait timeout after")


@dataclass(frozen=True)
class Failure:
    """What ended a rank or a job, as a message that can be passed between processes."""

    text: str
    mistake: bool = False  # whether it is the user's mistake, and not a fault

    @classmethod
    def of(cls, error: BaseException, config: Config, rank: int) -> "Failure":
        """Words an exception: with advice if memory ran out or a rank timed out, and with a traceback for a fault."""
        if isinstance(error, UserError | RankError):
            return cls(without_secrets(str(error), config), isinstance(error, UserError))
        said = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(said):
            notes = "\n".join(getattr(error, "__notes__", ()))
            advice = notes + _how_to_resume(config) if notes else memory_advice(config)
            return cls(f"rank {rank} ran out of memory ({first_line(error)}); {advice}")
        trace = "".join(traceback.format_exception(error)).rstrip()
        if _TIMED_OUT.search(said):
            return cls(
                f"rank {rank} waited {config.run.timeout_seconds} seconds for another rank and gave up. Each rank's "
                f"stack is in {config.run_dir / 'logs'}; if one was only slow, raise run.timeout_seconds.\n{trace}"
            )
        return cls(without_secrets(f"rank {rank} failed:\n{trace}", config))

    @property
    def code(self) -> int:
        """The command's exit code."""
        return 2 if self.mistake else 1

    def show(self) -> None:
        say(f"error: {self.text}")

    def error(self) -> Exception:
        """The exception that `framework.run` raises for it."""
        return UserError(self.text) if self.mistake else RankError(self.text)


def without_secrets(message: str, config: Config) -> str:
    """A message less the secrets of the environment and of the config, and less what looks like one."""
    return str(redacted(without(message, secret_values(config.to_dict()))))


def memory_advice(config: Config) -> str:
    """The settings that would save memory and that this run has not used. Those that keep the update come first."""
    zero, model, plugin_keys = config.zero, config.model, []
    if config.reward.functions:  # or the run samples nothing
        with suppress(UserError):  # a broken plugin must not hide the failure that is being reported
            plugin_keys = plugin_memory_keys(config)
    remedies = {
        "a lower train.micro_tokens": True,
        "model.gradient_checkpointing=true": not model.gradient_checkpointing,
        "sp=zigzag" if config.sp.name == "none" else "a higher sp.degree, on more ranks": True,
        "model.offload_activations=true on GPUs": model.gradient_checkpointing and not model.offload_activations,
        "a lower model.head_chunk_tokens": True,
        **{f"a lower {key}": True for key in plugin_keys},
        "zero=stage3": zero.stage < 3 and config.peft.name != "qlora",
        "zero.offload_optimizer=true on GPUs": zero.stage > 0 and not zero.offload_optimizer,
        "peft=lora": config.peft.name == "none",
        "a lower data.max_length": True,
    }
    listed = ", ".join(remedy for remedy, unused in remedies.items() if unused)
    return f"settings that help: {listed}{_how_to_resume(config)}"


def _how_to_resume(config: Config) -> str:
    """A line that names the run's folder, since another layout has another default one."""
    if config.task.name != "train":
        return ""
    folder = str(config.run_dir)
    if not re.fullmatch(r"[\w./-]+", folder):  # quoted for Hydra, and then for the shell
        folder = "'{}'".format(folder.replace("'", r"\'").replace("${", r"\${"))
    setting = f"run.dir={folder}"
    setting = f'"{setting}"' if "'" in setting and not re.search(r'["$`\\!]', setting) else shlex.quote(setting)
    return f"\nTo go on from the last checkpoint, add {setting}; a change of peft or data needs a new run.dir"
