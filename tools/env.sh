# Sourced by the other scripts: makes `.venv` in the checkout, installs tfshards and activates it.
# Usage: . tools/env.sh [EXTRAS]
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
wanted="$(cat setup.cfg requirements/* | cksum) ${1:-}"
if ! grep -qxF "$wanted" .venv/installed 2>/dev/null; then
    echo "Installing tfshards into .venv; TensorFlow makes this take a minute or two." >&2
    python -m pip install --quiet --editable ".${1:+[$1]}"
    echo "$wanted" >> .venv/installed
fi
