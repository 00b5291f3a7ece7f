"""The files of a model, which is named by a folder or by a hub id. An id may end in `@revision`, as in the hub's URLs.

A hub model's file is downloaded into the hub's cache. The hub's client turns to that cache when it is offline, cannot
connect or is refused, so a model that was downloaded once goes on loading.
"""

import os
from pathlib import Path


def expanded(model: str) -> str:
    """The name with a leading `~` expanded, and otherwise as it was typed, since a hub id is no path."""
    return os.path.expanduser(model)  # noqa: PTH111


def at_revision(model: str, revision: str | None) -> str:
    """The name of a hub model at a branch, tag or commit. A folder has no revisions, and keeps its name."""
    return f"{model}@{revision}" if revision and not Path(expanded(model)).is_dir() else model


def split_revision(model: str) -> tuple[str, str | None]:
    """The folder or hub id, and the revision, as `from_pretrained` takes them."""
    name, _, revision = model.partition("@")
    return (name, revision) if revision and not Path(expanded(model)).is_dir() else (expanded(model), None)


def fetch_file(model: str, name: str) -> Path:
    """The local path of a model's file. For a hub model, its parent is the snapshot that is named for the commit.

    Raises FileNotFoundError if the model has no such file, or if the hub is out of reach and its cache has none; and
    another OSError if the model is unknown or gated.
    """
    if (folder := Path(expanded(model))).is_dir():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{model} has no {name}")
        return folder / name

    from huggingface_hub import errors, hf_hub_download

    repository, revision = split_revision(model)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RevisionNotFoundError as error:
        raise OSError(f"{repository} has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(f"{model} has no {name}") from error
    except errors.GatedRepoError:  # a kind of the next, but this model exists
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise OSError(f"{model} is neither a folder nor a model that you can read on the hub") from error


def find_file(model: str, name: str) -> Path | None:
    """As `fetch_file`, for a file that a model need not have: None if it is not to be had."""
    from huggingface_hub.errors import GatedRepoError

    try:
        return fetch_file(model, name)
    except (FileNotFoundError, GatedRepoError):  # the hub refuses even absent files of a gated model that is cached
        return None
