"""What an installed package holds, and what it loads. scripts/test-install.sh runs the installs."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import memferry

ROOT = Path(__file__).parent.parent
HEAVY = {"dask", "distributed", "duckdb", "matplotlib", "ml_dtypes", "numpy", "pandas", "polars", "pyarrow"}
HEAVY |= {"pyopencl", "rich"}


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("mf.machine().places", set()),
        ("sys.argv[1:] = ['--help']; from memferry.cli.main import main; main()", set()),
        ("sys.argv[1:] = ['query', '--help']; from memferry.cli.main import main; main()", set()),
        ("list(mf.stream(mf.empty(8, 'f4')))", {"numpy"}),
        ("mf.sql('select 1')", {"duckdb", "numpy", "pyarrow"}),
    ],
)
def test_a_heavy_package_loads_only_when_it_is_used(code, needed):
    start = "import atexit, sys, memferry as mf; atexit.register(lambda: print(*sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", f"{start}; {code}"], text=True)
    assert HEAVY & set(output.splitlines()[-1].split()) == needed


def test_the_package_carries_its_types():
    assert {"py.typed", "_core.pyi"} <= {path.name for path in Path(memferry.__file__).parent.iterdir()}


def test_a_failed_build_names_every_library():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    libraries = (ROOT / "scripts/libraries.txt").read_text().split()
    assert set(libraries) <= set(settings["messages"]["after-failure"].split())
