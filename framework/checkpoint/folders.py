"""What is in a run's folder: which files a run wrote, its checkpoints, and replacing a model safely.

A user may add files to the folder at any time, so each file is known by how it begins. A link counts as what it points
to. Nothing here imports torch.
"""

import codecs
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.migrate import upgraded_record
from framework.errors import UserError

MANIFEST = "checkpoint.json"
_HEAD_BYTES = 2**16
_LEDGER = ".written"
_LOG = rb'\{"step": \d|\0|(\{("(s(t(e(p("(: ?)?)?)?)?)?)?)?)?\Z'  # a whole first line, or a zeroed or torn one
_BEGINNINGS = {
    r"(metrics|rollouts|eval|eval_rollouts)\.jsonl": _LOG,
    r"examples\.jsonl": rb'\{"row": \d+, ("source": \d+, )?"sequences": \[|\Z',
    r"status\.json": rb'\{\s*"state": "\w+",\s*"step": \d+,\s*"phase": |\0|\Z',
    r"rank-\d+\.log": rb"\S+ rank \d+ is process \d+|\0|\Z",
    r"report\.html": rb"(?s)<!doctype html>.*?<title>[^<]*Longrein</title>",
}
_GROUPS = ("task", "algo", "sp", "zero", "generation", "model", "peft", "data", "sampler", "optim", "train", "run")
_CHECKPOINT_FILE = re.compile(r"checkpoint\.json|position\.(json|safetensors)|tensors-\d+-\d+\.safetensors")
# What an export that follows need not have, and a loader would mistake for a part of it.
_OF_THE_MODEL = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json")


def is_foreign(file: Path) -> bool:
    """Whether something is at this path that no run wrote."""
    if not os.path.lexists(file):
        return False
    try:
        if not file.is_file():
            return True
        known = next((start for name, start in _BEGINNINGS.items() if re.fullmatch(name, file.name)), None)
        if known is not None and re.match(known, head(file)):
            return False
        return _entry(file.name, file) not in file.with_name(_LEDGER).read_bytes()
    except OSError:
        return True


def record(name: str, content: Path) -> None:
    """Notes that `content` is about to become the file `name` beside it. For files that have no fixed beginning."""
    with content.with_name(_LEDGER).open("ab") as ledger:
        ledger.write(_entry(name, content))


def head(file: Path) -> bytes:
    with file.open("rb") as content:
        return content.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)


def is_resolved_config(values: Any) -> bool:
    """Whether these settings are a run's, which has every key, even those of the optimizer that it does not use."""
    groups = values if isinstance(values, dict) else {}
    whole = all(isinstance(groups.get(name), dict) for name in _GROUPS)
    return whole and {"betas", "momentum"} <= groups["optim"].keys()


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def checkpoint_files(folder: Path) -> list[Path]:
    """The files in a checkpoint's folder that a run wrote."""
    return [file for file in folder.glob("*") if _CHECKPOINT_FILE.fullmatch(file.name)]


def is_checkpoint(folder: Path) -> bool:
    """Whether a run saved this folder as a checkpoint, however damaged it is now."""
    return folder.is_dir() and (bool(checkpoint_files(folder)) or is_vacant(folder))


def saved_in(checkpoints: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, newest first."""
    found = [
        path for path in checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and is_checkpoint(path)
    ]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def first_record(files: Iterable[Path]) -> dict[str, Any] | None:
    """The first of these identities or manifests that can be read, in today's format. No checksum is compared."""
    for file in files:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return upgraded_record(json.loads(file.read_bytes()))
    return None


def is_vacant(folder: Path) -> bool:
    """Whether a folder can be put at this path with nothing lost."""
    return not any(folder.iterdir()) if folder.is_dir() else not os.path.lexists(folder)


def refuse_foreign(paths: Iterable[Path], key: str = "run.dir") -> None:
    """Raises UserError if there are any of these paths, which a run would write though it did not make them."""
    if listed := ", ".join(map(str, paths)):
        raise UserError(
            f"this command would overwrite what no run of Longrein wrote: {listed}; choose another {key}, or move "
            "that away"
        )


def _entry(name: str, content: Path) -> bytes:
    return f"{name} {content.stat().st_size} {zlib.crc32(head(content))}\n".encode()


def is_whole(folder: Path) -> bool:
    """Whether the folder has a model's or an adapter's settings and all of its weights."""
    try:
        names = ["config.json", "model.safetensors"]
        if (folder / "adapter_config.json").exists():
            names = ["adapter_model.safetensors"]
        elif (index := folder / "model.safetensors.index.json").exists():
            names[1:] = set(json.loads(index.read_bytes())["weight_map"].values())
        return all((folder / name).stat().st_size for name in names)
    except (OSError, ValueError, KeyError):
        return False


def staging(folder: Path) -> Path:
    """Where to write a model that `promote` is to make `folder`. It is on the disk that a link there leads to."""
    return _beside(folder, "new")


def promote(folder: Path, staged: Path) -> None:
    """Puts a staged model or checkpoint in the place of `folder`, in such a way that a kill leaves one or the other."""
    tidy(folder)
    if folder.exists():
        _target(folder).rename(_beside(folder, "old"))
    staged.rename(_target(folder))
    tidy(folder)


def tidy(folder: Path) -> None:
    """Completes or undoes a promotion. What a user had added to the old model's folder moves to the new one."""
    old = _beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(_target(folder))
    for entry in list(old.glob("*")):
        ours = _OF_THE_MODEL.fullmatch(entry.name) or _CHECKPOINT_FILE.fullmatch(entry.name)
        if not ours and not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(old, ignore_errors=True)


def _target(folder: Path) -> Path:
    return folder.resolve() if folder.is_symlink() else folder


def _beside(folder: Path, suffix: str) -> Path:
    return _target(folder).with_name(f".{_target(folder).name}.{suffix}")
