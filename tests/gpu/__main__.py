"""Runs the tests marked `gpu`, a part at a time, and writes one JSON file on what happened."""

import argparse
import sys
from pathlib import Path

from tests.gpu.report import ROOT, Part, write_report


def parts():
    """In order. The limits add up to nine and a half minutes, and a part may use what those before it have left."""
    others = (file for file in sorted(ROOT.glob("tests/**/test_*.py")) if file.parent.name != "gpu")
    elsewhere = [str(file.relative_to(ROOT)) for file in others if "mark.gpu" in file.read_text()]
    return [
        Part("machine", 30, ["tests/gpu/test_machine.py"], needed=True),
        Part("kernels", 130, ["tests/gpu/test_kernels.py", "tests/gpu/test_fused.py", *elsewhere]),
        Part("runs", 150, ["tests/gpu/test_resume.py", "tests/gpu/test_verify.py"]),
        Part("size", 260, ["tests/gpu/test_size.py"]),
    ]


def main():
    chosen = parts()
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--only", nargs="+", choices=[part.name for part in chosen[1:]])
    parser.add_argument("--rehearse", action="store_true", help="on the pretended device and a tiny model, with no GPU")
    given = parser.parse_args()
    chosen = [part for part in chosen if part.needed or part.name in (given.only or [part.name])]
    passed = write_report(chosen, given.output, given.rehearse)
    print(f"\n{'All passed' if passed else 'Not all passed'}. Please send us {given.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
