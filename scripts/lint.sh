#!/usr/bin/env bash
# Runs every linter on every tracked file.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/ruff format --check
.venv/bin/ruff check
.venv/bin/mypy
git ls-files '*.sh' .ci/run | xargs shellcheck
git ls-files '*.cpp' '*.hpp' 'include/*.h' 'examples/*.c' | xargs clang-format --dry-run -Werror
hw/common/lint.sh card
hw/common/lint.sh vlink

# From version 22 clang-tidy passes over system headers, which makes it three times as fast.
cmake --preset lint >/dev/null
cmake --build build/lint --target verilate >/dev/null
sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' build/lint/compile_commands.json | grep -v nanobind-static |
  xargs -d '\n' -P "$(nproc)" -n 1 clang-tidy-22 --quiet -p build/lint --config-file=.clang-tidy \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
