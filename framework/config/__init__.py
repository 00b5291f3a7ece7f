"""The typed config. Nothing here imports torch or Hydra, so a mistake in it is reported at once."""

import dataclasses
import hashlib
import json
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from framework.config.algo import AlgoConfig, ReferenceConfig
from framework.config.data import DataConfig
from framework.config.model import ModelConfig, PeftConfig
from framework.config.online import GenerationConfig, RewardConfig
from framework.config.parallel import SpConfig, ZeroConfig
from framework.config.run import CheckpointConfig, LauncherConfig, RunConfig, TaskConfig
from framework.config.section import Choice, parse_section, unknown_key
from framework.config.training import EvalConfig, OptimConfig, ScheduleConfig, TrainConfig
from framework.errors import UserError

_UNNAMED = {
    "peft": ("merge",),
    "reward": ("timeout_seconds", "sample_timeout_seconds"),
    "generation": (
        *("url", "host", "folder", "sync"),
        *("wait_seconds", "timeout_seconds", "retries", "max_requests", "max_logp_gap"),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A whole run. `conf/` documents each key."""

    task: TaskConfig = field(default_factory=TaskConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    sp: SpConfig = field(default_factory=SpConfig)
    zero: ZeroConfig = field(default_factory=ZeroConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    peft: PeftConfig = field(default_factory=PeftConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sampler: Choice = field(default_factory=lambda: Choice(name="shuffled"))
    collator: Choice = field(default_factory=lambda: Choice(name="tree"))
    reward: RewardConfig = field(default_factory=RewardConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    logger: Choice = field(default_factory=lambda: Choice(name="none"))
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def __post_init__(self) -> None:
        if self.peft.name == "qlora" and self.zero.stage == 3:
            raise UserError("peft=qlora cannot run under zero=stage3, which does not shard 4-bit weights; use stage2")
        if self.model.dtype == "bfloat16":
            self.zero.check_bfloat16()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        sections = typing.get_type_hints(cls)
        for name in values:
            if name not in sections:
                raise unknown_key(name, sections)
        return cls(**{name: parse_section(sections[name], value, name) for name, value in values.items()})

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain values under the keys of the command line; the inverse of `from_dict`."""
        sections: dict[str, dict[str, Any]] = json.loads(json.dumps(dataclasses.asdict(self)))
        for values in sections.values():
            values.update(values.pop("options", {}))
        return sections

    @property
    def chosen_metrics(self) -> dict[str, str]:
        """The keys that name a metric, and their values."""
        named = {"run.metric": self.run.metric, "checkpoint.best_metric": self.checkpoint.best_metric}
        return {key: name for key, name in named.items() if name is not None}

    @property
    def run_dir(self) -> Path:
        if self.run.dir is not None:
            return Path(self.run.dir).expanduser()
        # Only what differs from the defaults is hashed, so a release that adds a key leaves the folder's name alone.
        defaults = Config().to_dict()
        changed = {
            f"{group}.{key}": value
            for group, values in self.to_dict().items()
            for key, value in values.items()
            if (key not in defaults[group] or value != defaults[group][key]) and _names_folder(group, key)
        }
        if self.task.name in ("eval", "verify"):  # the other tasks work in the training run's folder
            changed["task.name"] = self.task.name
        digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
        return Path("runs") / f"{self.algo.name}-{digest[:10]}"


def _names_folder(group: str, key: str) -> bool:
    """Another partition, time limit or server, or a tracker that is added later, still finds the run."""
    if group in ("launcher", "run"):
        return key in ("nproc", "nodes", "resume_from")
    return group not in ("task", "checkpoint", "logger") and key not in _UNNAMED.get(group, ())
