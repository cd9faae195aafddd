#!/usr/bin/env bash
# Runs every linter on every tracked file.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/packages.sh lint

.venv/bin/ruff format --check
.venv/bin/ruff check
.venv/bin/mypy
git ls-files '*.sh' .ci/run | xargs shellcheck
git ls-files '*.cpp' '*.hpp' | xargs clang-format --dry-run -Werror

# This preset has every source file, the bindings too.
cmake --preset asan >/dev/null
git ls-files '*.cpp' | xargs -P "$(nproc)" -n 4 clang-tidy --quiet -p build/asan \
  --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics
