"""Drawn set-ups, each judged by the reference.

python -m tests.drawn soak MINUTES [SEED]   draws new cases, and prints each that fails as a command, shrunk
python -m tests.drawn NAME=VALUE...         runs one case; a dimension that is not named has its simplest value
python -m tests.drawn array [STEPS]         makes array.txt cover the dimensions; each further step may make it cheaper
"""

import itertools
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch is imported

from framework.system.libraries import quiet_libraries, quiet_weight_bars
from framework.system.process import spare_full_collections
from tests import composing
from tests.drawn import drawing
from tests.drawn.covering import covering_array
from tests.drawn.dimensions import DIMENSIONS
from tests.shared_ranks import shared_ranks


def shrunk(case, fails):
    """The case with as many dimensions at their simplest as leave it failing. Rules may tie two to one another."""
    tied = [("mesh", "sp"), ("objective", "rollouts", "decoding", "reference"), ("zero", "offload")]
    tied.append(("objective", "rollouts", "decoding", "reference", "following", "teacher_prompt"))
    for names in [("ending",), *tied, *((name,) for name in DIMENSIONS)]:
        simpler = case | {name: drawing.SIMPLEST[name] for name in names}
        if simpler != case and drawing.is_allowed(simpler) and fails(simpler):
            return shrunk(simpler, fails)  # a value that a rule has held may be free now
    return case


def soak(failure_of, minutes, first_seed):
    deadline, failures = time.monotonic() + 60 * minutes, 0
    for tried in itertools.count(1):
        case = drawing.drawn(first_seed + tried - 1)
        if (failure := failure_of(case)) is not None:
            failures += 1
            print(f"FAILED {drawing.written(case)}\n  {failure}", flush=True)
            print(f"  python -m tests.drawn {drawing.written(shrunk(case, failure_of))}", flush=True)
        if time.monotonic() > deadline:
            print(f"{tried} set-ups from seed {first_seed} on, of which {failures} failed", flush=True)
            return failures


def main(words):
    if words[0] == "array":
        cases = covering_array(drawing.stored_array(), int(words[1]) if words[1:] else 0)
        drawing.ARRAY.write_text("".join(drawing.written(case) + "\n" for case in cases))
        return 0
    spare_full_collections()
    quiet_libraries()
    quiet_weight_bars()
    from framework.testing import Ranks
    from tests.drawn.judge import Judge

    with tempfile.TemporaryDirectory() as models, closing(lender := shared_ranks(Ranks)):
        judge = Judge(next(lender), Path(models))

        def check(case):
            with tempfile.TemporaryDirectory() as folder, mock.patch("hydra.compose", composing.cached):
                judge.check(case, Path(folder))

        def failure_of(case):
            try:
                return check(case)
            except (Exception, pytest.fail.Exception) as error:
                return f"{type(error).__name__}: {str(error).strip()[-300:]}"

        if words[:1] == ["soak"]:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the runs' own lines
            return soak(failure_of, float(words[1]), int(words[2] if words[2:] else time.time() * 1000) % 2**31) > 0
        check(drawing.parsed(words))
        print("passed")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
