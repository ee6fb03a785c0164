#!/usr/bin/env bash
# Builds a wheel, and an environment without tfshards that has what Colab has, and other trainers.
# Usage: tools/user_env.sh FOLDER, with uv on the path.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

uv venv --quiet --seed --python="$(command -v python)" "$1/env"
uv pip install --quiet --python="$1/env/bin/python" --only-binary=nvidia-dali-cuda120 \
    tensorflow transformers 'tokenizers<1' ipykernel grain jax nvidia-dali-cuda120
"$1/env/bin/python" -m pip install --quiet --no-compile torch==2.13.0

# From a copy, since a build leaves files behind.
mkdir "$1/source"
cp -r "$checkout"/{tfshards,requirements,README.md,pyproject.toml,setup.cfg} "$1/source"
uv build --quiet --wheel --out-dir="$1" "$1/source"
