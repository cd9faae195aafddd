#!/usr/bin/env bash
# Runs the core's C++ tests on emulated AArch64, on an emulated x86-64 CPU without AVX, and as an ordinary user.
# Usage, on x86-64: scripts/test-portable.sh [aarch64|nehalem|user]...
set -euo pipefail
cd "$(dirname "$0")/.."

root=$PWD
programs=(test_{base,topology,memory,codec,move,cache,tasks,flow,c,malloc})
not_emulated=$(sed '/^#/d' tests/not-emulated.txt | xargs | tr ' ' :)
(($#)) || set -- aarch64 nehalem user
scripts/packages.sh emulated
# On a disk, since nothing is ever cold in tmpfs.
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work"

# run PRESET SKIPPED LAUNCHER...
run() {
  cmake --preset "$1" >/dev/null
  cmake --build "build/$1" -j "$(nproc)" --target "${programs[@]}"
  for program in "${programs[@]}"; do
    echo "== $machine: $program"
    env -C "$work" HOME="$work" timeout -s KILL 300 "${@:3}" "$root/build/$1/tests/$program" --gtest_brief=1 \
      --gtest_filter="-$2" || failed+=("$machine/$program")
  done
}

failed=()
for machine in "$@"; do
  case $machine in
    aarch64)
      scripts/sysroot.sh
      run aarch64 "$not_emulated" qemu-aarch64 -cpu neoverse-n1 -L "$root/build/sysroot-arm64/root"
      ;;
    # PoCL's compiler would take minutes.
    nehalem) run release "$not_emulated" env OCL_ICD_VENDORS=/none qemu-x86_64 -cpu Nehalem ;;
    user)
      # That user must be able to read the checkout.
      launcher=()
      ((EUID != 0)) || launcher=(setpriv --reuid=nobody --regid=nogroup --clear-groups)
      run release "" "${launcher[@]}"
      ;;
    *)
      echo "usage: $0 [aarch64|nehalem|user]..." >&2
      exit 2
      ;;
  esac
done
echo "Failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
