#!/usr/bin/env bash
# Runs Triton kernels on the CPU, in Triton's interpreter. Their packages are kept out of the environment, where other
# libraries would find Triton and take it for a GPU. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
packages=$PWD/.venv-triton
wanted="triton==3.9.0 fla-core==0.6.2 mamba-ssm==2.3.1"
if [[ $(cat "$packages/wanted" 2>/dev/null) != "$wanted" ]]; then
    rm -rf "$packages"
    # mamba-ssm is published as source. These two build it without its CUDA extension, and without fetching a wheel.
    # shellcheck disable=SC2086
    MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE \
        python -m pip install --quiet --no-compile --no-deps --no-build-isolation --target "$packages" $wanted
    echo "$wanted" >"$packages/wanted"
fi
PYTHONPATH=$packages TRITON_INTERPRET=1 exec pytest --override-ini 'addopts=--import-mode=importlib' tests/triton "$@"
