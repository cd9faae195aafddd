#!/usr/bin/env bash
# Proves card_isolation.sv for all time, by induction. With --broken it then breaks the RTL in several ways,
# and fails unless it finds a counterexample for each.
set -euo pipefail
cd "$(dirname "$0")"
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# Edits a copy of the RTL with the sed script $1, and runs Yosys's solver on it with the options $2.
solve() {
  sed "$1" ../rtl/card_{pkg,registers,mmu}.sv >"$scratch/card.sv"
  yosys -q -p "read_verilog -sv -formal -I../rtl ../../common/rtl/flags.sv $scratch/card.sv card_isolation.sv
    prep -flatten -top card_isolation; techmap -autoproc -map one_word.v; cd card_isolation
    connect -set mmu.entries_q.kept_address watched_space,watched_page; opt_clean; check -assert
    sat -prove-asserts $2"
}

solve '' '-tempinduct -maxsteps 6 -verify'
echo "The MMU's isolation is proved."

[[ ${1:-} == --broken ]] || exit 0
while IFS='|' read -r fault edit; do
  solve "$edit" '-seq 7 -falsify'
  echo "It fails if $fault."
done <<'END'
any function may write entries|s/assign privileged = .*/assign privileged = write_q;/
two spaces share a table|s/\(MMU_SPACE_LOW+:SpaceBits\]\)/\1 \& 9'hff/; s/assign space = \(.*\);/assign space = \1 \& 9'hff;/
a page number wraps|s/ && page >> IndexBits == '0//
reading implies writing|s/write_q ? entry_q\[1\] : //
END
