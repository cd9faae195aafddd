#!/usr/bin/env bash
# Builds the sdist, and a wheel that holds every library it needs and serves Python 3.11 and later, into dist/.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/packages.sh core
tools=$PWD/build/wheel-tools
"${PYTHON:-python3}" -m venv "$tools"
PATH=$tools/bin:$PATH
pip --disable-pip-version-check --quiet install auditwheel build nanobind patchelf wheel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The benches' peers and Verilator's runtime would be more libraries to carry, which few users want.
echo "Building the wheel; the first time takes a few minutes."
pip --disable-pip-version-check --quiet wheel . --no-deps --wheel-dir "$work/plain" \
  --config-settings=build-dir=build/portable --config-settings=wheel.py-api=cp311 \
  --config-settings=cmake.define.MEMFERRY_BENCH_PEERS=OFF --config-settings=cmake.define.verilator_program=OFF
auditwheel repair "$work"/plain/*.whl --wheel-dir "$work/repaired" 2>"$work/log" || { cat "$work/log" >&2 && exit 1; }
wheel unpack "$work"/repaired/*.whl --dest "$work/unpacked" >/dev/null

# Prints the Debian package of each library that auditwheel has copied, under a name with a hash in it.
bundled_packages() {
  find "$work"/unpacked/*/memferry.libs -type f -printf '*/%f\n' | sed -E 's/-[0-9a-f]{8}\.so/.so/' |
    xargs -d '\n' dpkg-query --search | cut -d: -f1
}

notices=$(echo "$work"/unpacked/*/*.dist-info)/licenses/bundled
mkdir -p "$notices"
echo "The libraries in memferry.libs are Debian's, renamed, and you may replace them. These commands fetch their sources," \
  "and those of the headers that memferry was built with." >"$notices/SOURCES"
packages=$(bundled_packages)
sort -u - scripts/libraries.txt <<<"$packages" | while read -r package; do
  # shellcheck disable=SC2016 # These are dpkg's fields.
  dpkg-query --show -f 'apt-get source ${source:Package}=${source:Version}\n' "$package"
  cp "/usr/share/doc/$package/copyright" "$notices/$package"
done | sort -u >>"$notices/SOURCES"
grep -rhoE '/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$notices" | sort -u | xargs cp -t "$notices"
cp "$tools"/lib/python*/site-packages/nanobind-*.dist-info/licenses/LICENSE "$notices/nanobind"

rm -rf dist
mkdir dist
wheel pack "$work"/unpacked/* --dest-dir dist >/dev/null
python -m build --quiet --sdist
ls -sh dist/*
