#!/bin/sh
# Installs this checkout for a cluster's node into the active Python environment. Needs uv.
set -eu
cd "$(dirname "$0")/.."

# pyproject.toml keeps libtpu out of uv's view of the `tpu` extra, so it is named here.
libtpu=$(grep -m 1 -o 'libtpu==[0-9.]*' pyproject.toml)

if grep -q '^\[tool.uv.sources.marin-levanter\]' pyproject.toml; then
    # Another Levanter has other requirements. `exclude-newer` still gives every node the same versions.
    uv pip install --editable '.[gcp]' "$libtpu"
else
    uv pip install --editable '.[gcp]' "$libtpu" --constraints infra/constraints.txt
fi
