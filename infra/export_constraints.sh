#!/bin/sh
# Rewrites constraints.txt from pyproject.toml. Needs uv.
set -eu
cd "$(dirname "$0")/.."

pins=$(uv export --no-dev --all-extras --no-hashes --no-emit-project --no-annotate --no-header)
# pyproject.toml keeps libtpu out of uv's view of the `tpu` extra, so it is added here.
libtpu=$(grep -m 1 -o 'libtpu==[0-9.]*' pyproject.toml)
printf '%s\n' '# Made by `sh infra/export_constraints.sh`.' "$pins" "$libtpu" > infra/constraints.txt
