#!/bin/sh
# Installs bubblewrap, which runs the model's code in a sandbox, on Debian or Ubuntu.
# Ubuntu 22.04, which TPU VMs run, has one that cannot limit a folder's size. There it is built.
set -eu

version=0.12.0
sha256=9760d007363e3abba7c747489910f9f82d9fca53ba3bd3282e396fa3c97a3314

is_installed() { bwrap --help 2> /dev/null | grep -q -e --size; }
if [ "$(id -u)" = 0 ]; then sudo=; else sudo=sudo; fi
# A new VM may still be installing its updates.
apt_install() { $sudo apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@"; }

is_installed && exit
$sudo apt-get update
apt_install bubblewrap
is_installed && exit

apt_install ca-certificates curl gcc libc6-dev libcap-dev meson pkg-config xz-utils
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
curl --retry 5 -fsSLO \
    "https://github.com/containers/bubblewrap/releases/download/v$version/bubblewrap-$version.tar.xz"
echo "$sha256  bubblewrap-$version.tar.xz" | sha256sum -c -
tar -xJf "bubblewrap-$version.tar.xz"
meson setup build "bubblewrap-$version" -Dtests=false -Dman=disabled -Dselinux=disabled
ninja -C build bwrap
$sudo install build/bwrap /usr/local/bin/bwrap
