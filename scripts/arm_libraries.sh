#!/bin/sh
# arm_libraries.sh FOLDER: unpacks Debian's arm64 builds of what yoke and its unit tests link against.
# apt works on lists of its own, so this needs no root and changes nothing on this computer.
set -eu

packages=$("$(dirname "$0")/packages.sh" libraries build test rdma)
[ "$(cat "$1/packages" 2>/dev/null)" != "$packages" ] || exit 0

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$1" "$state/lists/partial" "$state/archives/partial"
touch "$state/status" # apt puts its lock beside this

arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" "$@"
}

# One broken source must not stop packages that come from another.
arm_apt update || true
# shellcheck disable=SC2086 # one word for each package
arm_apt install --download-only --no-install-recommends libc6-dev $packages
for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$1"
done

# Links that start at the root must lead into the folder.
find "$1" -type l -lname '/*' -exec sh -c 'for link; do ln -sfnr "$0$(readlink "$link")" "$link"; done' "$1" {} +
echo "$packages" >"$1/packages"
