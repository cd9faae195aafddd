"""The layers' order, the installed C++ files, and the examples in docstrings."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["base", "topology", "memory", "codec", "move", "cache", "tasks", "flow", "query", "cluster", "cli"]
# In Python an array at any place is `memory`, since `empty` makes them all.
LAYER_OF = {**dict.fromkeys(["arena", "device", "npy", "packed", "persistent"], "memory"), "tensors": "move"}
USES = re.compile(r'^\s*(?:#include "(?:memferry/)?(\w+)/|(?:from|import) memferry\.(\w+))', re.MULTILINE)


@pytest.mark.parametrize("top", ["include/memferry", "src", "bindings", "python/memferry"])
def test_a_layer_uses_only_those_before_it(top):
    checked = 0
    for path in (ROOT / top).rglob("*"):
        layer = path.relative_to(ROOT / top).parts[0].split(".")[0]
        layer = LAYER_OF.get(layer, layer) if path.suffix == ".py" else layer
        if layer in LAYERS and path.suffix in (".cpp", ".hpp", ".py"):
            used = {"".join(found) for found in USES.findall(path.read_text())}
            used = {LAYER_OF.get(name, name) for name in used}
            assert not used & set(LAYERS[LAYERS.index(layer) + 1 :]), path
            checked += 1
    assert checked > 3


@pytest.mark.parametrize(
    "name",
    [path for path in (ROOT / "python").rglob("*.py") if ">>>" in path.read_text()],
    ids=lambda path: path.stem,
)
def test_docstring_examples(name):
    module = importlib.import_module(".".join(name.relative_to(ROOT / "python").with_suffix("").parts))
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.skipif(not Path(sys.prefix, "include/memferry").exists(), reason="needs `make setup`")
def test_c_and_cpp_programs_build_against_the_installed_files(folder):
    def run(*command, **env):
        return subprocess.run(
            command, cwd=folder, env={**os.environ, **env}, check=True, stdout=subprocess.PIPE
        ).stdout

    flags = run("pkg-config", "--cflags", "--libs", "memferry", PKG_CONFIG_PATH=f"{sys.prefix}/lib/pkgconfig")
    run("c++", "-std=c++20", ROOT / "examples/sum_file.cpp", *flags.split(), "-o", "by_pkg_config")
    run("cmake", "-G", "Ninja", ROOT / "examples", f"-DCMAKE_PREFIX_PATH={sys.prefix}")
    run(
        "cc", "-std=c99", "-Wall", "-Wextra", "-pedantic-errors", ROOT / "examples/sum_file.c", *flags.split()
    )
    run("ninja", "sum_file", "sum_file_c")
    (folder / "numbers").write_bytes((7).to_bytes(8, sys.byteorder) * 1000)
    for program in ("by_pkg_config", "a.out", "sum_file", "sum_file_c"):
        assert run(f"./{program}", "numbers") == b"7000\n"
