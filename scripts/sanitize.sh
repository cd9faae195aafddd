#!/usr/bin/env bash
# Runs the C++ tests under ASan with UBSan and under TSan, and the bindings' tests under the former.
set -euo pipefail
cd "$(dirname "$0")/.."

for preset in asan tsan; do
  ctest --preset $preset -j 2
done

# Python is not built with the sanitizer, so that must load first, and libstdc++ for it to see exceptions.
# Python frees little at exit, so leaks are left to the C++ tests.
LD_PRELOAD="$(clang++-22 -print-file-name="libclang_rt.asan-$(uname -m).so") $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$PWD/build/asan/python \
  .venv/bin/python -m pytest -m "not whole_process" tests/memory tests/move tests/cache \
  tests/flow/test_channel.py tests/flow/test_graph.py tests/query/test_damage.py
