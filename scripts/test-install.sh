#!/usr/bin/env bash
# Installs the wheel and the sdist of dist/, and the last commit, each in a new environment outside the checkout.
# There it runs the demo and the README's examples. Usage: scripts/test-install.sh [wheel|sdist|git]...
set -euo pipefail
cd "$(dirname "$0")/.."

root=$PWD
declare -A sources=([wheel]=$(echo "$root"/dist/*.whl) [sdist]=$(echo "$root"/dist/*.tar.gz) [git]=git+file://$root)
(($#)) || set -- wheel sdist git
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
# pip builds under TMPDIR. With relative paths, ccache knows those files from the checkout's build.
export TMPDIR=$work CCACHE_BASEDIR=$work MEMFERRY_PROFILE=$work/profile.json PIP_DISABLE_PIP_VERSION_CHECK=1

for kind in "$@"; do
  echo "== $kind"
  mkdir "$work/$kind"
  cd "$work/$kind"
  "${PYTHON:-python3}" -m venv venv
  venv/bin/pip --quiet install --no-compile "${sources[$kind]}"
  venv/bin/memferry demo --scale 0.001 --rounds 1 | grep 'All answers agree'
  # shellcheck disable=SC2016 # The backquotes are Markdown's.
  sed -n '/^```python$/,/^```$/{/^```/!p}' "$root/README.md" | venv/bin/python - >/dev/null
  venv/bin/memferry query "select count(*) from 'data.arrow'" --format csv | grep -x 1000000
  venv/bin/memferry run --place fast -- sort "$root/README.md" | cmp - <(sort "$root/README.md")
  venv/bin/memferry bench alloc --scale 0.001 --rounds 1 --json | grep -c '"who": "memferry"'
  test -f venv/lib/python*/site-packages/memferry/py.typed
  test -f venv/lib/python*/site-packages/memferry/_core.pyi
  rm -rf "${work:?}/$kind"
done
echo "All installs work."
