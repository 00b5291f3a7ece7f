"""Longrein: post-training of language models on long sequences.

docs/architecture.md maps the packages, each of which imports only those below it. The public names are those in a
module's `__all__`, and docs/plugins.md lists them. All others may change in any release.
"""

from typing import TYPE_CHECKING, Any

from framework.errors import RankError, Stopped, UserError

if TYPE_CHECKING:
    from framework.script import Trainer

__all__ = ["RankError", "Stopped", "Trainer", "UserError", "run"]


def run(*arguments: str) -> Any:
    """Does what `python -m framework *arguments` does. Training and evaluation give each metric's last value.

    Ranks are new processes that import the calling script, so call it under `if __name__ == "__main__":`.
    """
    from framework import cli
    from framework.cli.compose import compose

    return cli.run(compose(arguments))


def __getattr__(name: str) -> Any:
    """Imports the trainer, and so torch, only for a program that asks for it."""
    if name != "Trainer":
        raise AttributeError(f"module 'framework' has no attribute {name!r}")
    from framework.system.libraries import quiet_libraries

    quiet_libraries()
    from framework.script import Trainer

    return Trainer
