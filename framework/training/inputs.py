"""Compares what a run was trained on with what its settings name now. It needs neither ranks nor loaded weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from framework.checkpoint.identity import Identity, digests_of, is_local, template_digest, weights_digest
from framework.config import Config
from framework.data.tokenize.vocabulary import load_vocabulary
from framework.errors import UserError
from framework.job import load_job, teacher_sources
from framework.model.source import ModelSource
from framework.step.objective import Objective
from framework.training import resume

_BY_CONTENT = ("data.", "model.path", "reference.path", "teacher.path")


def check_finished(config: Config, note: Callable[[str], None]) -> None:
    """Raises UserError if the finished run in the folder is another experiment. Inputs that are gone do not count."""
    if (saved := resume.saved_identity(config)) is None:
        return
    identity = Identity.of_config(config)
    if saved.contents and all(key.startswith(_BY_CONTENT) for key in identity.changes_from(saved)):
        digests = {
            "model.path": _weights_digest(config, config.model.path),
            "reference.path": _weights_digest(config, config.reference.path),
            "teacher.path": _teachers_digest(config),
            "data.": data_digest(config, note, saved.contents.get("data.")),
            "data.chat_template": _template_digest(config),
        }
        identity = replace(identity, contents={key: digest for key, digest in digests.items() if digest})
    resume.refuse(identity.changes_from(saved), config)


def data_digest(config: Config, note: Callable[[str], None], resumed: str | None = None) -> str | None:
    """The digest of the training data, or None with a warning if something that it is made from is gone.

    `resumed` is the digest that the run has stored, as `load_job` takes it.
    """
    training = replace(config, data=replace(config.data, eval_path=None, eval_split=None))
    try:
        return load_job(training, quiet=True, resumed=resumed).splits.train.fingerprint
    except UserError as error:
        if _has_all_inputs(config):  # then the files hold something else, which is not even rows
            raise
        note(f"warning: the data cannot be compared with what the run was trained on: {error}")
        return None


def _has_all_inputs(config: Config) -> bool:
    try:
        Objective.load(config.algo)
        load_vocabulary(config.model.pinned_path, config.data)
        ModelSource.describe(config.model)
    except UserError:
        return False
    sources = [config.data.path] if isinstance(config.data.path, str) else config.data.path or []
    return all(Path(source if isinstance(source, str) else source.path).expanduser().is_file() for source in sources)


def _template_digest(config: Config) -> str | None:
    with suppress(UserError):
        return template_digest(load_vocabulary(config.model.pinned_path, config.data))
    return None


def _weights_digest(config: Config, path: str | None) -> str | None:
    with suppress(UserError, OSError):
        if path is not None and Path(path).expanduser().is_dir():
            source = ModelSource.describe(config.model, path, "model.path")
            return weights_digest(source) if is_local(source) else None
    return None


def _teachers_digest(config: Config) -> str | None:
    with suppress(UserError, OSError):
        if all(Path(path).expanduser().is_dir() for path in config.teacher.paths.values()):
            return digests_of(teacher_sources(config).values(), loaded=False).get("teacher.path")
    return None
