#!/usr/bin/env bash
# Lints a design with Verilator, and has Yosys check that it has no latch, loop or signal without one driver.
set -euo pipefail
# shellcheck source=hw/common/design.sh
. "$(dirname "$0")/design.sh"

verilator --lint-only -Wall -Irtl -F "$design.f" --top-module "$design"
yosys -q -e . -p "$read_design; select -assert-none t:*latch* t:\$sr; opt_clean; check -assert"
