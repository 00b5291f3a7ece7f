"""Which of a run's many metrics matter most. That follows from those that it logs, so a plugin's loss is served too."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from framework.data.dataset import HELD_OUT

_WITH_REWARDS = ("reward", "pass@1", "pass@k", "completions/mean_length", "episodes/calls", "kl", "entropy")
_ACCURACIES = ("rewards/accuracies", "accuracy")
_WITH_A_LOSS = ("loss", *_ACCURACIES, "rewards/margins", "margin", "mean_token_accuracy", "teacher_kl", "reward")
_MOST = 6


@dataclass(frozen=True)
class MetricNames:
    """Reads the names of one run's metrics."""

    sets: tuple[str, ...]  # the evaluation sets that have names
    chosen: tuple[str, ...]  # the metrics that the user's settings name
    has_teacher: bool  # then rewards, if there are any, are only watched

    @classmethod
    def of(cls, settings: Mapping[str, Mapping[str, Any]]) -> "MetricNames":
        """From a run's settings, which may be of an earlier release."""

        def setting(group: str, key: str) -> Any:
            return settings.get(group, {}).get(key)

        paths = setting("data", "eval_path")
        chosen = {setting("run", "metric"): None, setting("checkpoint", "best_metric"): None}
        return cls(
            (*(paths if isinstance(paths, Mapping) else ()), HELD_OUT),
            tuple(name for name in chosen if name not in (None, "loss")),
            bool(setting("teacher", "path")),
        )

    def split(self, name: str) -> tuple[str, str | None]:
        """The metric, and the set that it was measured on: None for training, and "" for a lone evaluation set."""
        if not name.startswith("eval/"):
            return name, None
        name = name.removeprefix("eval/")
        found = next((own for own in self.sets if name.startswith(f"{own}/")), "")
        return name.removeprefix(f"{found}/") if found else name, found

    def leading(self, logged: Collection[str]) -> list[str]:
        """The few metrics to show first, without `eval/`. The most telling comes first."""
        metrics = {self.split(name)[0] for name in logged}
        listed = _WITH_REWARDS if self._learns_from_rewards(metrics) else _WITH_A_LOSS
        usual = (widest_pass(metrics) if name == "pass@k" else name for name in listed)
        wanted = dict.fromkeys((*(self.split(name)[0] for name in self.chosen), *usual, "grad_norm"))
        return [name for name in wanted if name in metrics][:_MOST]

    def measure(self, logged: Collection[str]) -> str:
        """The metric to compare runs by. A policy gradient's loss says nothing, and DPO's changes scale with beta."""
        metrics = {self.split(name)[0] for name in logged}
        usual = ("reward",) if self._learns_from_rewards(metrics) else _ACCURACIES
        return next(
            (name for name in (*(self.split(own)[0] for own in self.chosen), *usual) if name in metrics), "loss"
        )

    def evaluation_table(self, heading: str, metrics: Mapping[str, float]) -> list[list[str]]:
        """An evaluation's leading figures as cells: a row for each metric, and a column for each set."""
        values = {self.split(name): value for name, value in metrics.items()}
        sets = list(dict.fromkeys(own for _, own in values))
        rows = [
            [f"  {name}", *(f"{values[name, own]:.4g}" if (name, own) in values else "" for own in sets)]
            for name in self.leading(metrics)
        ]
        return [[heading, *map(set_label, sets)], *rows]

    def _learns_from_rewards(self, metrics: Collection[str]) -> bool:
        return "reward" in metrics and not self.has_teacher


def widest_pass(metrics: Collection[str]) -> str:
    """The pass@k with the largest k among these."""
    sizes = [int(k) for name in metrics if name.startswith("pass@") and (k := name.removeprefix("pass@")).isdecimal()]
    return f"pass@{max(sizes, default=1)}"


def set_label(name: str | None) -> str:
    """What to call the set that `MetricNames.split` gave."""
    return "training" if name is None else "held out" if name in ("", HELD_OUT) else name
