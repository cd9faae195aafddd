#!/usr/bin/env bash
# Builds the design in this folder with Verilator and runs its tests. Other arguments go to GoogleTest.
# With --waveform FILE, the last test that runs leaves its signals there.
set -euo pipefail
design=$(basename "$(realpath "$(dirname "$0")")")
root=$(realpath "$(dirname "$0")/../..")
build=$root/build/release
waveforms=OFF
if [[ ${1:-} == --waveform ]]; then
  export MEMFERRY_WAVEFORM=${2:?usage: $0 [--waveform FILE.vcd] [--gtest_filter=PATTERN]}
  build=$root/build/waveforms
  waveforms=ON
  shift 2
fi

for group in build test; do "$root/scripts/packages.sh" $group; done
cmake -S "$root" -B "$build" --preset release -DMEMFERRY_WAVEFORMS=$waveforms >/dev/null
cmake --build "$build" --target "test_${design}_rtl"
exec "$build/tests/${design}_rtl/test_${design}_rtl" "$@"
