#!/usr/bin/env bash
# Synthesizes a design for Cyclone 10 GX, the family nearest to Stratix 10 in Yosys, and prints its cells.
set -euo pipefail
# shellcheck source=hw/common/design.sh
. "$(dirname "$0")/design.sh"

report=$(mktemp)
trap 'rm "$report"' EXIT
yosys -q -p "$read_design; synth_intel_alm -family cyclone10gx -noiopad -noclkbuf -top $design; tee -o $report stat"
sed -n '/Number of cells/,$p' "$report"
