"""Trains as `python -m framework` does, but reports each step over a connection and waits there for its next turn.

python -P paced.py DESCRIPTOR OVERRIDE...

An earlier release's interpreter runs it too, so it imports nothing else of `benchmarks`.
"""

import importlib.util
import sys
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import framework


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    package = "tasks" if importlib.util.find_spec("framework.tasks.loop") else "training"  # as a baseline has it
    loop = importlib.import_module(f"framework.{package}.loop").Loop
    take_step = loop._take_step

    def paced(*arguments: Any) -> Any:
        state = take_step(*arguments)
        logged = "step_seconds", "tokens", "completions/mean_length", "peak_memory_bytes"
        connection.send([state.metrics.get(name, 0) for name in logged])
        connection.recv()
        return state

    with mock.patch.object(loop, "_take_step", paced):
        framework.run(*sys.argv[2:])


if __name__ == "__main__":
    main()
