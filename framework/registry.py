"""Finds plugins: by entry point, as `file.py:name` or as `package.module:name`.

A plugin is imported only when a run chooses it.
"""

import hashlib
import importlib.util
import pkgutil
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.errors import UserError, first_line

_FILE_PREFIX = "_framework_file_"


def registered(kind: str) -> EntryPoints:
    """The entry points in the group `framework.<kind>`.

    A scan opens a file of every installed package, so it is repeated only once a folder on the path has changed.
    """
    stamps = []
    for folder in map(Path, sys.path):
        with suppress(OSError):
            stamps.append((folder.absolute(), folder.stat().st_mtime_ns))
    return _scan(tuple(stamps)).select(group=f"framework.{kind}")


@lru_cache(maxsize=1)
def _scan(_stamps: tuple[tuple[Path, int], ...]) -> EntryPoints:
    found = entry_points()
    return EntryPoints(
        entry for group in found.groups if group.startswith("framework.") for entry in found.select(group=group)
    )


def installed(kind: str) -> list[str]:
    """The names that are registered as `kind`."""
    return sorted(registered(kind).names)


def load(kind: str, name: str, key: str) -> Any:
    """The plugin `name`: one registered as `kind`, `file.py:name` or `package.module:name`. Errors call it `key`."""
    where, colon, attribute = name.rpartition(":")
    if not colon:
        return _load_registered(kind, name, key)
    if not where.endswith(".py") and all(part.isidentifier() for part in where.split(".")):
        return _load_from_module(name, key)
    module = _import_file(Path(where).expanduser().resolve(), f"{key}={name}")
    if not hasattr(module, attribute):
        raise UserError(f"{key}={name}: {where} defines no `{attribute}`; check the name after the colon")
    return getattr(module, attribute)


def forget_edited_files() -> None:
    """Has the next `load` import anew each file that has changed. One process may make several runs."""
    for name in [name for name in sys.modules if name.startswith(_FILE_PREFIX)]:
        module = sys.modules[name]
        with suppress(OSError):
            if Path(str(module.__file__)).read_bytes() != module.__imported_source__:
                del sys.modules[name]


def _load_from_module(name: str, key: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except UserError:
        raise
    except Exception as error:  # importing runs the user's code
        raise UserError(
            f"{key}={name} cannot be imported ({first_line(error)}); give a registered name, file.py:name or "
            "package.module:name"
        ) from error


def _load_registered(kind: str, name: str, key: str) -> Any:
    found = {entry.value: entry for entry in registered(kind).select(name=name)}
    if not found:
        raise UserError(
            f"{key}={name} is not installed; use one of {', '.join(installed(kind))}, or give your own as "
            "file.py:name or package.module:name"
        )
    if len(found) > 1:
        raise UserError(f"{key}={name} is registered twice, as {' and '.join(sorted(found))}; uninstall one of them")
    (entry,) = found.values()
    try:
        return entry.load()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{key}={name}: the plugin {entry.value} cannot be imported ({first_line(error)}); repair or reinstall it"
        ) from error


def _import_file(path: Path, setting: str) -> ModuleType:
    """Imports a file once, under a name made from its path, so that files of one name do not collide."""
    name = f"{_FILE_PREFIX}{hashlib.sha256(str(path).encode()).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UserError(f"{setting}: {path} is not a Python file; give the plugin as path/to/file.py:name")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The file may import its neighbours, as a script may. Last on the path, they cannot shadow a library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # From the source, since cached bytecode misses an edit of the same length within the same second.
        source = vars(module)["__imported_source__"] = path.read_bytes()
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise UserError(f"{setting}: {path} cannot be imported ({first_line(error)}); repair that file") from error
    return module
