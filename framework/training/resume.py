"""Chooses the checkpoint that a run starts from, refuses one of another experiment, and loads it."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from framework.checkpoint.identity import Identity
from framework.checkpoint.store import MANIFEST, Checkpoint, Damaged, saved_in
from framework.checkpoint.tensors import StoredTensors, shapes_of
from framework.config import Config
from framework.distributed.agreement import on_first
from framework.distributed.mesh import RankGroup
from framework.errors import UserError
from framework.job import Job
from framework.report.run_folder import RunFolder
from framework.system.redaction import may_equal
from framework.training.callbacks import Callbacks
from framework.training.feed_state import read_feed_state
from framework.training.loop_state import LoopState
from framework.training.session import Session

# Rollouts that were made before a branch are still its own if only these differ.
_AFTER_ROLLOUTS = ("optim.", "schedule.", "callbacks.", "train.steps", "train.epochs")
_OF_THE_ORDER = ("sampler.", "data.", "train.batch_size", "train.seed", "model.path", "generation.max_new_tokens")


def candidates(config: Config) -> list[Path]:
    """The checkpoints that a run could start from, best first. A branch uses run.resume_from until it has its own."""
    own, given = saved_in(RunFolder(config.run_dir).checkpoints), config.run.resume_from
    if given is not None and Path(given).expanduser().resolve().is_relative_to(config.run_dir.resolve()):
        raise UserError(f"run.resume_from={given} is inside run.dir; a branch needs a new run.dir")
    return own or ([] if given is None else named(given, "run.resume_from"))


def named(given: str, key: str) -> list[Path]:
    """The checkpoints that a user means by a path: one, or all of a run."""
    path = Path(given).expanduser()
    found = [path] if (path / MANIFEST).exists() else saved_in(RunFolder(path).checkpoints) or saved_in(path)
    if not found:
        raise UserError(
            f"{key}={given} holds no checkpoint; give a run's folder or one of its checkpoints/step-* folders "
            "(to start from a saved model, use model.path)"
        )
    return found


def first_intact(paths: Sequence[Path], world: RankGroup, note: Callable[[str], None]) -> Checkpoint:
    """The first of these checkpoints that is not damaged. Collective."""
    faults = []
    for path in paths:
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify(world)
        except Damaged as damage:
            faults.append(f"the checkpoint {path} is damaged ({damage})")
            continue
        for fault in faults:
            note(f"warning: {fault}; using {path.name} instead")
        return checkpoint
    raise UserError(f"{faults[0]}, and no earlier one is usable; restore it, or choose a new run.dir to start again")


def check_folder(job: Job) -> None:
    """Raises UserError if the folder holds another experiment, as far as can be told without ranks or weights."""
    config, folder = job.config, RunFolder(job.config.run_dir)
    paths = candidates(config)
    for path in paths:
        with suppress(Damaged):
            return _check(Checkpoint.open(path), job, Identity.of(job, loaded=False))
    has_models = any(path.exists() for path in (folder.path / "exports", folder.best, folder.unrecorded_mark))
    if has_models and (saved := saved_identity(config)) is not None:
        refuse(Identity.of(job, loaded=False).changes_from(saved), config)


def saved_identity(config: Config) -> Identity | None:
    """What the run in the folder was trained with. The first release left digests only in checkpoints."""
    folder = RunFolder(config.run_dir)
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Identity.from_stored(json.loads(folder.identity_file.read_bytes()))
    for path in saved_in(folder.checkpoints):
        with suppress(Damaged):
            return Identity.from_stored(Checkpoint.open(path).manifest)
    return Identity(settings) if folder.begun and (settings := folder.config()) else None


def origin_identity(config: Config) -> Identity | None:
    """What the run that a new branch comes from was trained with."""
    for path in candidates(config) if config.run.resume_from else ():
        with suppress(Damaged):
            return Identity.from_stored(Checkpoint.open(path).manifest)
    return None


def choose_start(job: Job, world: RankGroup, note: Callable[[str], None]) -> Checkpoint | None:
    """The checkpoint to start from, if any. Collective.

    Damaged checkpoints of this run are renamed, since their steps will be saved again.
    """
    paths = on_first(world, lambda: candidates(job.config))
    if not paths:
        return None
    start = first_intact(paths, world, note)
    if world.index == 0 and is_own(start, job.config):
        for path in paths[: paths.index(start.path)]:
            path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))
    return start


def is_own(checkpoint: Checkpoint, config: Config) -> bool:
    """Whether this run saved the checkpoint, and is not branching from it."""
    return checkpoint.path.parent == RunFolder(config.run_dir).checkpoints


def restore(session: Session, checkpoint: Checkpoint, identity: Identity, callbacks: Callbacks) -> LoopState:
    """Loads a checkpoint into the session. Collective; call it once the reference has the starting weights."""
    assert session.engine is not None
    _check(checkpoint, session.job, identity)
    manifest, partition = checkpoint.manifest, session.engine.partition
    check_shapes(checkpoint, shapes_of(partition.parameters))
    changes = identity.changes_from(Identity.from_stored(manifest))
    slots = [] if changes.keys() & {"optim.name", "optim.momentum"} else manifest["tensors"]["slots"]
    StoredTensors(checkpoint.tensor_files).restore(partition, slots, manifest["tensors"]["updates"])

    feed_state = read_feed_state(checkpoint.path)
    if not any(key.startswith("callbacks.") for key in changes):
        callbacks.load_state_dict(feed_state.get("callbacks", {}))
    if not all(key.startswith(_AFTER_ROLLOUTS) for key in changes):
        # The prompts of batches that were waiting are sampled again. What a sampler knows of its rows still holds.
        kept = ["cursor", *["sampler"] * (not any(key.startswith(_OF_THE_ORDER) for key in changes))]
        feed_state = {key: feed_state[key] for key in kept if key in feed_state}
    elif any(key.startswith("train.") for key in changes):
        feed_state["whole_passes"] = False  # the steps that are left may not make whole passes
    session.feed.load_state_dict(feed_state)
    state = LoopState.from_manifest(manifest["progress"])
    if not is_own(checkpoint, session.job.config):
        state = replace(state, stopped_for=None)
    return replace(state, skipped_in_a_row=0) if changes else state


def check_shapes(checkpoint: Checkpoint, ours: Mapping[str, list[int]]) -> None:
    """Raises UserError unless the checkpoint has just these trained parameters."""
    theirs = checkpoint.shapes
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise UserError(
                f"{checkpoint.path} is of another model: {name} is {theirs.get(name, 'not trained')} there and "
                f"{ours.get(name, 'not trained')} here; use its model and peft settings, or turn it into a model.path "
                "with task=export"
            )


def _check(checkpoint: Checkpoint, job: Job, identity: Identity) -> None:
    config = job.config
    if is_own(checkpoint, config):
        saved = Identity.from_stored(checkpoint.manifest)
        changes = identity.changes_from(saved)
        origin = saved.config["run"]["resume_from"]
        if config.run.resume_from is not None and not may_equal(origin, config.run.resume_from):
            changes["run.resume_from"] = f"was {origin or 'null'}, is {config.run.resume_from}"
        refuse(changes, config)
    elif checkpoint.step >= (steps := job.steps(job.order())):
        raise UserError(
            f"run.resume_from={config.run.resume_from} is at step {checkpoint.step}, and this run ends at step "
            f"{steps}; raise train.steps or train.epochs, which count from the start of the first run"
        )


def refuse(changes: Mapping[str, str], config: Config) -> None:
    """Raises UserError if there are changes, which make the run in the folder another experiment."""
    if changes:
        listed = "".join(f"\n  {key}: {how}" for key, how in changes.items())
        raise UserError(
            f"run.dir={config.run_dir} holds another experiment:{listed}\nchoose a new run.dir, and add "
            f"run.resume_from={config.run_dir} to branch from this one's last checkpoint"
        )
