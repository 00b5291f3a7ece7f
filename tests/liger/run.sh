#!/usr/bin/env bash
# Runs Liger's real kernels on the CPU, in Triton's interpreter. Both are kept out of the environment, where other
# libraries would find Triton and take it for a GPU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
packages=$PWD/.venv-liger
[[ -d $packages ]] || python -m pip install --quiet --no-compile --no-deps --target "$packages" liger-kernel==0.8.7 triton==3.9.0
PYTHONPATH=$packages TRITON_INTERPRET=1 exec pytest --override-ini 'addopts=--import-mode=importlib' tests/liger "$@"
