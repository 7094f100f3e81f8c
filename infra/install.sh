#!/bin/sh
# Usage: install.sh [EXTRA]...
# Installs this checkout for a cluster's node into the active Python environment, with those extras
# and with the packages of infra/requirements.txt, if you have written one. It also installs
# the sandbox's bubblewrap. Needs uv.
set -eu
cd "$(dirname "$0")/.."

extras=gcp
for extra in "$@"; do
    case $extra in
        gym | tinker | verifiers) extras=$extras,$extra ;;
        *) echo "install.sh: there is no extra '$extra' for nodes. Use gym, tinker or verifiers." >&2; exit 2 ;;
    esac
    # reasoning-gym needs pycosat, which has no wheels.
    if [ "$extra" = gym ] && ! command -v cc > /dev/null; then
        if [ "$(id -u)" = 0 ]; then sudo=; else sudo=sudo; fi
        $sudo apt-get update
        # A new VM may still be installing its updates.
        $sudo apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends gcc libc6-dev
    fi
done

sh infra/install_sandbox.sh

# pyproject.toml keeps libtpu out of uv's view of the `tpu` extra, so it is named here.
set -- --editable ".[$extras]" "$(grep -m 1 -o 'libtpu==[0-9.]*' pyproject.toml)"
if [ -f infra/requirements.txt ]; then
    set -- "$@" --requirements infra/requirements.txt
fi
# Another Levanter has other requirements. `exclude-newer` still gives every node the same versions.
if ! grep -q '^\[tool.uv.sources.marin-levanter\]' pyproject.toml; then
    set -- "$@" --constraints infra/constraints.txt
fi
uv pip install "$@"
