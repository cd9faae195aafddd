# shellcheck shell=bash
# Sourced by the scripts here. Design NAME lies in hw/NAME, lists its sources in NAME.f, and has NAME on top.

design=${1:?usage: $0 DESIGN, such as card}
cd "$(dirname "${BASH_SOURCE[0]}")/../$design" || exit

# Yosys's commands to read it, with its default parameters and without its assertions.
# shellcheck disable=SC2034
read_design="read_verilog -sv $(xargs <"$design.f"); hierarchy -check -top $design; proc -noopt; chformal -remove"
