"""`logger=wandb`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from framework.bounds import NonNegativeInt, PositiveInt
from framework.errors import first_line
from framework.report.html.episode import is_episode
from framework.report.html.pages import episode_page
from framework.report.tracking import RolloutLines, TrackedRun
from framework.system.extras import require
from framework.system.terminal import say

require("wandb", "wandb", "logger=wandb")

_COLUMNS = ("step", "row", "prompt", "completion", "reward", "advantage")
_PROMPT_TOKENS = 2000  # a long prompt's end, in each row of the table


class Wandb:
    """Sends the config, the metrics and now and then a table of rollouts to Weights & Biases."""

    def __init__(
        self,
        run: TrackedRun,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        tags: Sequence[str] = (),
        mode: Literal["online", "offline"] | None = None,
        rollouts: NonNegativeInt = 16,
        rollouts_every: PositiveInt = 10,
    ) -> None:
        import wandb

        self._wandb, self._decode, self._rows, self._every = wandb, run.decode, rollouts, rollouts_every
        self._next_table, own = 0, run.config.get("run", {})
        arguments: dict[str, Any] = {
            "project": project or os.environ.get("WANDB_PROJECT", "longrein"),
            "entity": entity,
            "name": run_name or run.folder.resolve().name,
            "tags": list(dict.fromkeys([*own.get("tags", ()), *tags])) or None,
            "notes": own.get("notes"),
            "group": run.sweep,
            "id": run.id,
            "resume": "allow",
            "dir": run.folder,
            "config": dict(run.config),
            # Its copies of the console and of the command line could hold secrets.
            "settings": wandb.Settings(silent=True, console="off", x_disable_meta=True),
        }
        try:
            self._run = wandb.init(mode=mode, **arguments)
        except Exception as error:
            say(f"warning: wandb cannot start ({first_line(error)}); logging offline, for `wandb sync` to send later")
            wandb.teardown()  # or its service goes on holding the run's id
            self._run = wandb.init(mode="offline", **arguments)

    def log(self, step: int, metrics: Mapping[str, float], rollouts: RolloutLines) -> None:
        values: dict[str, Any] = {name: value for name, value in metrics.items() if name != "step"}
        if rollouts and self._rows and step >= self._next_table:
            self._next_table = step - step % self._every + self._every
            rows = [self._row(line) for line in rollouts[: self._rows]]
            values["rollouts"] = self._wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
        self._run.log(values, step=step, commit=True)

    def _row(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """The table's cells for a line of rollouts.jsonl. An episode's whole transcript is a page of its own."""
        prompt = self._decode(line["prompt_ids"][-_PROMPT_TOKENS:])
        row = {column: prompt if column == "prompt" else line[column] for column in _COLUMNS}
        if is_episode(line):
            page = self._wandb.Html(episode_page(line, self._decode), inject=False, data_is_not_path=True)
            row |= {"ending": line["ending"], "transcript": page}
        return row

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
