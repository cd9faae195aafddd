#!/usr/bin/env bash
# Runs every linter on every tracked file.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/ruff format --check
.venv/bin/ruff check
.venv/bin/mypy
git ls-files '*.sh' .ci/run | xargs shellcheck
git ls-files '*.cpp' '*.hpp' | xargs clang-format --dry-run -Werror

# This preset has every source file, the bindings too, in one unit for each folder.
cmake --preset asan >/dev/null
sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' build/asan/compile_commands.json | grep -v nanobind-static |
  xargs -d '\n' -P "$(nproc)" -n 1 clang-tidy --quiet -p build/asan --config-file=.clang-tidy \
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
