#!/usr/bin/env bash
# Unpacks Debian's AArch64 libraries into build/sysroot-arm64/root. It needs no root and installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

top=$PWD/build/sysroot-arm64
[[ ! -d $top/root ]] || exit 0

# With a state of its own, apt takes this for an empty AArch64 machine.
mkdir -p "$top"/{lists,archives}/partial
: >"$top/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$top" -o Dir::State::status="$top/status" -o Dir::Cache="$top" -o Debug::NoLocking=1)
mapfile -t libraries <scripts/libraries.txt
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends -y "${libraries[@]}" libgtest-dev

# The compiler brings these headers, perhaps of another revision.
rm "$top"/archives/libc6-dev_*.deb
for package in "$top"/archives/*.deb; do dpkg -x "$package" "$top/unpacking"; done
# An absolute link would lead to this machine's own files.
find "$top/unpacking" -type l -lname '/*' -printf '%l\0%p\0' |
  while read -rd '' target && read -rd '' link; do ln -sfnr "$top/unpacking$target" "$link"; done
mv "$top/unpacking" "$top/root"
