#!/usr/bin/env bash
# Runs the tests of devices and the gpu bench from build/gpu-kit, and fails if there is no GPU.
# PYTHON names the interpreter, and BENCH holds more arguments for the bench.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
kit=$PWD/build/gpu-kit
if [[ ! -e $kit/python/memferry/_core$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))') ]]; then
  echo "build/gpu-kit has no build for $("$python" -V). Make one with: scripts/gpu-kit.sh <a Python of that version>" >&2
  exit 1
fi

# The kit stays as it is. The package is put together from it and the tree, with the libraries that are missing here.
work=$(mktemp -d "$PWD/build/gpu-run-XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir "$work"/{lib,memferry}
ln -s "$PWD"/python/memferry/* "$kit"/python/memferry/* "$work/memferry"
ln -s "$kit"/lib/* "$work/lib"
installed=$(PATH=$PATH:/sbin ldconfig -p)
for library in "$kit"/spare/*; do
  [[ $installed == *"${library##*/} ("* ]] || ln -s "$library" "$work/lib"
done
export LD_LIBRARY_PATH=$work/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1

"$python" -c '
import sys
import memferry
try:
    print("Testing on", memferry.empty(1, place="gpu").place, memferry.devices("gpu")[0].model)
except (OSError, ValueError) as error:
    sys.exit(f"There is no GPU to test on: {error}")
'

failed=()
step() { "${@:2}" || failed+=("$1"); }
step test_device env -C "$work" "$kit/bin/test_device" --gtest_brief=1 --gtest_filter='Device*:CudaDevice*'
step test_move env -C "$work" "$kit/bin/test_move" --gtest_brief=1 --gtest_filter='*/gpu'
step pytest "$python" -m pytest -q -rfEs -p no:cacheprovider tests/device tests/tensors -k 'not hub'
read -ra more <<<"${BENCH:-}"
step bench "$python" -m memferry bench gpu --data "$work/data" "${more[@]}"

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
