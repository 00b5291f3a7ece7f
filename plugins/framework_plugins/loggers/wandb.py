"""`logger=wandb`: a run in Weights & Biases, which stays the same run after a resume."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import ValidationError

from framework.errors import UserError, first_line
from framework.plugin import Config, NonNegativeInt, PositiveInt, require, say
from framework.plugin.tracking import earlier_metrics, episode_page
from framework.report.tracking import TrackedRun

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
            "project": _project(project),
            "entity": entity,
            "name": run_name or run.folder.resolve().name,
            "tags": list(dict.fromkeys([*own.get("tags", ()), *tags])) or None,
            "notes": own.get("notes"),
            "group": run.sweep,
            "dir": run.folder,
            "config": dict(run.config),
            # Its copies of the console and of the command line could hold secrets.
            "settings": wandb.Settings(silent=True, console="off", x_disable_meta=True),
        }
        self._sent = run.folder / "wandb" / "sent.json"  # the id of wandb's run, and the last step that it was given
        self._sent.parent.mkdir(exist_ok=True)
        try:
            self._start(run, arguments | {"mode": mode})
        except Exception as error:
            say(f"warning: wandb cannot start ({first_line(error)}); logging offline, for `wandb sync` to send later")
            wandb.teardown()  # or its service goes on holding the run's id
            self._start(run, arguments | {"mode": "offline"})

    @staticmethod
    def check(config: Config, options: Mapping[str, Any]) -> None:
        """Raises UserError for a project or a tag that wandb refuses."""
        import wandb

        tried: dict[str, dict[str, Any]] = {
            "logger.project": {"project": _project(options["project"])},
            "logger.tags": {"run_tags": tuple(options["tags"])},
            "run.tags": {"run_tags": tuple(config.run.tags)},
        }
        for key, settings in tried.items():
            try:
                wandb.Settings(**settings)
            except (wandb.Error, ValueError) as error:
                reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                raise UserError(f"wandb refuses {key} ({reason}); change it") from error

    def _start(self, run: TrackedRun, arguments: Mapping[str, Any]) -> None:
        """Starts or resumes wandb's run. It drops any step that it has had, so those that a crash lost are rewound."""
        sent: Any = json.loads(self._sent.read_bytes()) if self._sent.exists() else {"id": run.id, "step": -1}
        if sent["step"] < run.first_step:
            self._run = self._wandb.init(id=sent["id"], resume="allow", **arguments)
            return
        if run.first_step:
            try:
                self._run = self._wandb.init(resume_from=f"{sent['id']}?_step={run.first_step - 1}", **arguments)
                return
            except self._wandb.Error as error:  # not every server or account may rewind
                say(f"wandb cannot rewind the run ({first_line(error)}), so a new one gets the steps that were kept")
                self._wandb.teardown()
        self._run = self._wandb.init(id=uuid.uuid4().hex[:16], **arguments)
        for step, metrics in earlier_metrics(run).items():
            self.log(step, metrics, ())

    def log(self, step: int, metrics: Mapping[str, float], rollouts: Sequence[Mapping[str, Any]]) -> None:
        values: dict[str, Any] = {name: value for name, value in metrics.items() if name != "step"}
        if rollouts and self._rows and step >= self._next_table:
            self._next_table = step - step % self._every + self._every
            rows = [self._row(line) for line in rollouts[: self._rows]]
            values["rollouts"] = self._wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
        (partial := self._sent.with_suffix(".partial")).write_text(json.dumps({"id": self._run.id, "step": step}))
        partial.replace(self._sent)
        self._run.log(values, step=step, commit=True)

    def _row(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """The table's cells for a line of rollouts.jsonl. An episode's whole transcript is a page of its own."""
        prompt = self._decode(line["prompt_ids"][-_PROMPT_TOKENS:])
        row = {column: prompt if column == "prompt" else line[column] for column in _COLUMNS}
        if "ending" in line:
            page = self._wandb.Html(episode_page(line, self._decode), inject=False, data_is_not_path=True)
            row |= {"ending": line["ending"], "transcript": page}
        return row

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _project(given: str | None) -> str:
    return given or os.environ.get("WANDB_PROJECT", "longrein")
