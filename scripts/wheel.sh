#!/bin/sh
# wheel.sh FOLDER [PIP FLAGS]: builds a wheel there, with copies of the libraries that it needs.
set -eu

folder=$1
shift
rm -rf "$folder"/*.whl "$folder/plain"
python3 -m venv "$folder/tools"
PATH=$(cd "$folder/tools/bin" && pwd):$PATH
pip wheel --quiet --no-deps --wheel-dir "$folder/plain" "$@" "$(dirname "$0")/.."
if [ "$(uname)" = Darwin ]; then
    pip install --quiet delocate
    delocate-wheel --wheel-dir "$folder" "$folder"/plain/*.whl
else
    pip install --quiet auditwheel patchelf
    auditwheel repair --wheel-dir "$folder" "$folder"/plain/*.whl
fi
