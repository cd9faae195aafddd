#!/usr/bin/env bash
# Builds the simulated card and runs its tests.
#
#   hw/card/simulate.sh [--waveform FILE.vcd] [-GPARAMETER=VALUE...] [GoogleTest's options]
#
# The last test that runs leaves its signals in the waveform. The parameters are those of rtl/card.sv.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
options=()
while (($#)); do
  if [[ $1 == --waveform && $# -gt 1 ]]; then
    export MEMFERRY_WAVEFORM=$2
    options+=(-DMEMFERRY_WAVEFORMS=ON)
    shift
  elif [[ $1 =~ ^-G(Page|Virtual|Physical)Bits=[0-9]+$ ]]; then
    options+=("-DMEMFERRY_CARD_${1#-G}")
  elif [[ $1 == --gtest_* ]]; then
    break
  else
    echo "usage: $0 [--waveform FILE.vcd] [-G{Page,Virtual,Physical}Bits=N...] [--gtest_filter=PATTERN]" >&2
    exit 2
  fi
  shift
done

# Another card than the usual one has a folder of its own.
build=$root/build/release
((${#options[@]} == 0)) || build=$root/build/card
for group in build test; do "$root/scripts/packages.sh" $group; done
cmake -S "$root" -B "$build" --preset release -U 'MEMFERRY_CARD_*' -U MEMFERRY_WAVEFORMS "${options[@]}" >/dev/null
cmake --build "$build" --target test_card_rtl
exec "$build/tests/card_rtl/test_card_rtl" "$@"
