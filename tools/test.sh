#!/usr/bin/env bash
# Sets up an environment and runs the tests. Arguments go to pytest, and `-m slow` runs the rest.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/env.sh dev

# The tests start hundreds of processes, and each would compile tfshards again.
unset PYTHONDONTWRITEBYTECODE

# Many tests wait for a server or a subprocess, so one more process than cores keeps them all busy.
processes=$(($(getconf _NPROCESSORS_ONLN) + 1))
python -m pytest --quiet --numprocesses="$processes" --maxprocesses=8 --dist=worksteal \
    -m "not slow" "$@"
