#!/bin/bash
# Fuzzes a parser with libFuzzer under ASan and UBSan: scripts/fuzz.sh TARGET SECONDS
#
# TARGET names tests/fuzz/TARGET.cpp. Comments in that file say what else it needs, as patterns from the root:
#   // sources: src/codec/842/*.cpp      // libraries: libhwy      // seeds: tests/codec/842/*.842
# Those sources are instrumented, and the rest comes from the library that `make test` built.
# It needs clang and its runtime (Debian: clang-22, libclang-rt-22-dev); $FUZZ_CXX names another clang.
# The corpus, and any input that fails, stay in build/fuzz/TARGET.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ $# != 2 || ! -f tests/fuzz/$1.cpp || ! -f build/release/libmemferry.so ]]; then
  echo "usage, after make test: $0 TARGET SECONDS. Targets: $(basename -s .cpp tests/fuzz/*.cpp | xargs)" >&2
  exit 2
fi
target=tests/fuzz/$1.cpp folder=build/fuzz/$1
listed() { sed -n "s|^// $1: ||p" "$target"; }
compiler=("${FUZZ_CXX:-clang++-22}" -std=c++20 -O1 -g1 "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)

mkdir -p "$folder/corpus"
for seed in $(listed seeds); do cp -f "$seed" "$folder/corpus/"; done
objects=()
for source in "$target" $(listed sources); do
  objects+=("build/fuzz/${source//\//-}.o")
  ccache "${compiler[@]}" -Iinclude -Isrc -Itests -c "$source" -o "${objects[-1]}"
done
# shellcheck disable=SC2046  # These are several words.
"${compiler[@]}" "${objects[@]}" -Lbuild/release -lmemferry -Wl,-rpath,"$PWD/build/release" \
  $(pkg-config --libs $(listed libraries)) -o "$folder/fuzzer"
"$folder/fuzzer" -max_total_time="$2" -artifact_prefix="$folder/" "$folder/corpus"
