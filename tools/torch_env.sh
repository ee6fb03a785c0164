#!/usr/bin/env bash
# Makes an environment that has tfshards and PyTorch's trainers, and no TensorFlow.
# Usage: tools/torch_env.sh FOLDER PACKAGE, with uv on the path. PACKAGE is a wheel or a checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

uv venv --quiet --seed --python="$(command -v python)" "$1"
"$1/bin/python" -m pip install --quiet --no-compile torch==2.13.0
uv pip install --quiet --python="$1/bin/python" --requirement="$checkout/requirements/core.txt" \
    accelerate datasets lightning torchdata transformers cryptography hypothesis psutil pytest pytest-xdist
uv pip install --quiet --python="$1/bin/python" --no-deps trl==1.20.0 "$2"
