#!/usr/bin/env bash
# Sets up an environment, tokenizes this project's manual, and reads a batch back.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/env.sh

tfshards tokenize README.md docs --out_dir=quickstart-data --overwrite
tfshards inspect quickstart-data
tfshards head quickstart-data --count=1 --max_length=60
TF_CPP_MIN_LOG_LEVEL=3 python -c '
import tfshards
print(next(iter(tfshards.read("quickstart-data").batch(2)))["text"][:, :8])'
