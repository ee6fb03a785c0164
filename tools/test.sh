#!/usr/bin/env bash
# Sets up an environment and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/env.sh dev

python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
