"""Decides when a run saves a checkpoint or a model, and does it."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint import store
from framework.checkpoint.identity import Identity
from framework.checkpoint.tensors import describe, write_share
from framework.checkpoint.vocabulary import stored_vocabulary
from framework.config.run import better_sign
from framework.distributed.agreement import on_first
from framework.model.export import export
from framework.report import model_folder
from framework.report.model_card import CARD, model_card
from framework.report.rank_log import RankLog
from framework.report.run_folder import SELECTION, RunFolder
from framework.system.disk import flush, replace_text, writing
from framework.training.callbacks import Callbacks
from framework.training.feed_state import StoredFeed
from framework.training.loop_state import LoopState
from framework.training.session import Session


class Checkpointer:
    """Saves a run's checkpoints, its exports and its best model. Every method is collective."""

    def __init__(
        self,
        session: Session,
        folder: RunFolder,
        rank_log: RankLog,
        identity: Identity,
        callbacks: Callbacks,
        step: int,
    ) -> None:
        """`step` is the one that the run starts after, which needs no saving."""
        self._session, self._folder, self._rank_log, self._identity = session, folder, rank_log, identity
        self._settings, self._world = session.job.config.checkpoint, session.policy.mesh.world
        self._callbacks, self._has_final = callbacks, False
        self._saved_step, self._saved_time = step, time.monotonic()
        self._best = on_first(self._world, self._start)

    def save_if_due(self, state: LoopState) -> bool:
        """Saves if enough steps or minutes have passed, or the run has ended, and says whether it was so."""
        settings, step = self._settings, state.step
        late = time.monotonic() - self._saved_time >= 60 * (settings.every_minutes or math.inf)
        last = state.is_last(self._session.steps) and settings.at_end
        if due := any(self._world.gather_objects(late)) or last or _falls_on(step, settings.every):
            self.save(state)
        return due

    def save(self, state: LoopState) -> None:
        if state.step == self._saved_step:
            return
        self._rank_log.enter("saving a checkpoint", state.step)
        on_first(self._world, self._folder.check_present)
        assert self._session.engine is not None
        partition, folder, identity = self._session.engine.partition, self._folder, self._identity
        self._session.feed.settle()
        position = StoredFeed(self._position() if folder.writes else {})

        def write(partial: Path) -> Iterator[Path]:
            yield from write_share(partition, partial)
            if folder.writes:
                yield from position.write(partial)
                for log in filter(Path.exists, (folder.path / name for name in folder.logs)):
                    flush(log)

        manifest = {
            "format": position.format,
            "progress": state.for_manifest(),
            **vars(identity),
            "vocabulary": stored_vocabulary(self._session.job.vocabulary),
            "dtype": str(self._session.policy.dtype).removeprefix("torch."),
            "tensors": describe(partition),
            **({"classifier": True} if self._session.job.source.classifier else {}),
        }
        store.save(folder.checkpoints, state.step, manifest, write, self._world)
        on_first(self._world, lambda: store.prune(folder.checkpoints, self._settings.keep))
        self._saved_step, self._saved_time = state.step, time.monotonic()

    def export_if_due(self, step: int, metrics: Mapping[str, float]) -> None:
        """Exports the model if this step is one of `export_every`, and again if it is the best so far."""
        settings = self._settings
        if _falls_on(step, settings.export_every):
            self._export(self._folder.exported(step), step, {})
        name = settings.best_metric
        if name is None:
            return
        # Rank 0's value, because a time differs from rank to rank.
        value = self._world.gather_objects(metrics.get(name, math.nan))[0]
        sign = better_sign(name, settings.best_mode)
        if math.isfinite(value) and (self._best is None or sign * value > sign * self._best):
            self._export(
                self._folder.best, step, {SELECTION: json.dumps({"metric": name, "value": value, "step": step})}
            )
            self._best = value

    def export_final(self, state: LoopState) -> None:
        """Saves the trained model once, with a card unless a user has put one there.

        Until the last step is recorded, a mark in the folder says that the run is not finished.
        """
        final, mark = self._folder.final, self._folder.unrecorded_mark

        def set_mark() -> None:
            with writing(mark):
                mark.unlink(missing_ok=True) if state.recorded else mark.touch()

        if not state.recorded:
            on_first(self._world, set_mark)
        if not self._has_final:
            card = {} if (final / CARD).exists() else {CARD: model_card(self._session.job, state.step)}
            self._export(final, state.step, card)
            self._has_final = True
        if state.recorded:
            on_first(self._world, set_mark)

    def _export(self, path: Path, step: int, texts: Mapping[str, str]) -> None:
        """Saves the model and these files as `path`, which keeps its earlier model until this one is whole."""
        self._rank_log.enter("exporting a model", step)
        on_first(self._world, self._folder.check_present)
        job, new = self._session.job, model_folder.staging(path)

        def promote() -> None:
            with writing(path):
                for name, text in texts.items():
                    replace_text(new / name, text)
                model_folder.promote(path)

        with writing(path):
            export(self._session.policy, job.vocabulary, new, job.config.peft.merge)
        on_first(self._world, promote)

    def _position(self) -> dict[str, Any]:
        callbacks = self._callbacks.state_dict()
        return self._session.feed.state_dict() | ({"callbacks": callbacks} if callbacks else {})

    def _start(self) -> float | None:
        """Records the run's identity, clears up after a kill, and gives the best value so far."""
        folder = self._folder
        with writing(folder.identity_file):
            replace_text(folder.identity_file, json.dumps(vars(self._identity)))
            store.prune(folder.checkpoints, self._settings.keep)
            model_folder.tidy(folder.best)
        with suppress(OSError, ValueError, KeyError, TypeError):
            selection = json.loads((folder.best / SELECTION).read_bytes())
            return float(selection["value"]) if selection["metric"] == self._settings.best_metric else None
        return None


def _falls_on(step: int, every: int | None) -> bool:
    return bool(step and every and step % every == 0)
