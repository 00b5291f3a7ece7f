#!/usr/bin/env bash
# Installs the last commit into a clean environment, and uses it from an empty folder as a newcomer would.
# With the argument `git` it is installed from a git URL, and otherwise from its wheel.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet "$root" "$work/source"
source=git+file://$work/source
if [[ ${1:-wheel} != git ]]; then
    python -m build --no-isolation --outdir "$work/dist" "$work/source" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
    source=$(echo "$work"/dist/*.whl)
fi
"${PYTHON:-python3}" -m venv "$work/env"
pip=("$work/env/bin/python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt")
"${pip[@]}" torch==2.13.0
"${pip[@]}" "$source" "$work/source/plugins/example"
rm -rf "$work/source"

unset PYTHONDONTWRITEBYTECODE
cd "$root"
INSTALLED=$work/env/bin pytest --override-ini 'addopts=--import-mode=importlib' tests/wheel
