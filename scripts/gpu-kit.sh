#!/usr/bin/env bash
# Builds what `make test-gpu` runs into build/gpu-kit, for a GPU machine that has no network or compiler.
# Usage: scripts/gpu-kit.sh [PYTHON], where PYTHON is of that machine's version.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${1:-python3}
tree=build/gpu-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
kit=build/gpu-kit
programs=(test_device test_move)

scripts/packages.sh build
scripts/packages.sh test
"$python" -m venv "$tree/venv"
"$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' |
  "$tree/venv/bin/pip" install --quiet --disable-pip-version-check --requirement /dev/stdin
cmake --preset release -B "$tree" -DMEMFERRY_PYTHON=ON -DPython_EXECUTABLE="$PWD/$tree/venv/bin/python" >/dev/null
cmake --build "$tree" --target _core "${programs[@]}"

rm -rf $kit
mkdir -p $kit/{bin,lib,spare,python/memferry}
cp "$tree"/python/memferry/_core.*.so $kit/python/memferry
cp -L "$tree"/libmemferry.so.0 $kit/lib
for program in "${programs[@]}"; do cp "$tree/tests/$program" $kit/bin; done
strip $kit/bin/* $kit/lib/* $kit/python/memferry/*.so

# Every machine has the C and C++ libraries, and theirs must match its driver and its Python.
ldd "$tree"/libmemferry.so.0 $kit/bin/* | awk '$3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev '/(libc|libm|libgcc_s|libstdc\+\+|libmemferry)\.so' | xargs cp -L -t $kit/spare
echo "$kit has $(du -sh $kit | cut -f1). Take it to the GPU machine with the source tree, and run: make test-gpu"
