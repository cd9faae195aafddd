#!/usr/bin/env bash
# Builds memferry and runs its Python tests with the oldest packages that pyproject.toml allows, in build/oldest.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=$PWD/build/oldest/venv
"${PYTHON:-python3}" -m venv --clear "$venv"
export PATH=$venv/bin:$PATH VIRTUAL_ENV=$venv
unset PYTHONPATH
pip install --quiet uv

# Each floor is pinned, so one that another package or this Python rules out is an error.
python - >build/oldest/floors.txt <<'END'
import re, tomllib
with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
project = settings["project"]
for group in settings["build-system"]["requires"], project["dependencies"], *project["optional-dependencies"].values():
    for requirement in group:
        if not requirement.startswith("memferry"):
            print(re.sub(r">=([\d.]+)", r"==\1", requirement))
END
uv pip install --system-certs --requirement build/oldest/floors.txt
pip install --quiet --no-build-isolation --no-deps --config-settings build-dir=build/oldest/wheel .
# An old package may call what a new one under it has deprecated.
python -m pytest -W default::DeprecationWarning "$@"
