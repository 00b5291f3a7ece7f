"""Optional dependencies, and the command that installs each."""

import importlib.util
import re
import shlex
from importlib.metadata import requires

from framework.errors import UserError


def install_command(extra: str) -> str:
    """The pip command for an extra. It names the packages, so it works however Longrein was installed."""
    lines = (line.partition(";") for line in requires("longrein") or ())
    packages = [package.strip() for package, _, marker in lines if marker.strip() == f'extra == "{extra}"']
    builds_on_torch = any(re.match(r"(flash-attn|mamba-ssm)[<>=]", package) for package in packages)
    return shlex.join(["pip", "install", *["--no-build-isolation"] * builds_on_torch, *packages])


def require(module: str, extra: str, setting: str) -> None:
    """Raises UserError, with the command that installs `extra`, if `module` is missing."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{setting} needs {module}; run `{install_command(extra)}`")
