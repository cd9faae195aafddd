"""Runs the manual's examples, and follows its links.

A block under a line `<!-- needs: WHAT -->` is only parsed, and is reported as skipped.
"""

import ast
import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import typer

from memferry.cli.bench import NAMES
from memferry.cli.main import app

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/release"
PAGES = sorted(
    path for pattern in ("*.md", "docs/*.md", "hw/*/*.md", "tests/*/*.md") for path in ROOT.glob(pattern)
)

# These run in tests/cluster, which has workers.
ELSEWHERE = {("cluster", "python"), ("cluster", "py"), ("cluster-transfers", "python")}

FENCE = re.compile(r"^(?:<!-- needs: ([^\n]*) -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    line: int
    needs: str | None
    language: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks_of(page):
    text = page.read_text()
    return [Block(page, text.count("\n", 0, it.start(3)) + 1, *it.groups()) for it in FENCE.finditer(text)]


BLOCKS = [block for page in PAGES for block in blocks_of(page) if block.language]


def to_run(language):
    return [
        block
        for block in BLOCKS
        if block.language == language and not block.needs and (block.page.stem, language) not in ELSEWHERE
    ]


def test_every_block_is_in_a_language_that_runs():
    for block in BLOCKS:
        is_run = (
            block.language in ("python", "cpp", "c", "sh") or (block.page.stem, block.language) in ELSEWHERE
        )
        assert is_run or block.needs, str(block)


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.needs], ids=str)
def test_a_block_that_cannot_run_here_parses(block):
    if block.language == "sh":
        subprocess.run(["bash", "-n", "-c", block.code], check=True)
    else:
        ast.parse(block.code)
    pytest.skip(f"needs {block.needs}")


@pytest.mark.parametrize(
    "page", sorted({block.page for block in to_run("python")}), ids=lambda page: page.name
)
def test_a_pages_python_runs_from_top_to_bottom(page, folder):
    code = "\n".join(block.code for block in to_run("python") if block.page == page)
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


@pytest.mark.parametrize("block", to_run("sh"), ids=str)
def test_shell(block, folder):
    if ".venv" in block.code and not Path(sys.prefix, "include/memferry").exists():
        pytest.skip("needs `make setup`")
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "examples").symlink_to(ROOT / "examples")
    for name in ("sales", "logs"):
        (folder / name).mkdir()
    for name in ("yours.parquet", "sales/1.parquet", "logs/1.parquet"):
        pyarrow.parquet.write_table(pa.table({"kind": ["a", "b"], "price": [1, 2]}), folder / name)
    np.save(folder / "x.npy", np.arange(1000))
    (folder / "solver").symlink_to("/bin/true")
    for name in ("program.cpp", "main.cpp"):
        (folder / name).write_text(
            "#include <memferry/base/size.hpp>\nint main() { memferry::format_size(1); }"
        )
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-eo", "pipefail", "-c", block.code], cwd=folder, env=environment, check=True)


def build(compiler, source, *flags):
    if not (BUILT / "libmemferry.so").exists():
        pytest.skip("needs `cmake --build --preset release`")
    program = source.with_suffix("")
    libraries = [f"-L{BUILT}", f"-Wl,-rpath,{BUILT}", *flags, "-lmemferry"]
    subprocess.run([compiler, source, f"-I{ROOT}/include", *libraries, "-o", program], check=True)
    return program


@pytest.mark.parametrize("block", to_run("c"), ids=str)
def test_c(block, folder):
    headers = "".join(f"#include <{name}.h>\n" for name in ("assert", "stdio", "string", "memferry/memferry"))
    (folder / "manual.c").write_text(f"{headers}int main(void) {{\n{block.code}}}\n")
    (folder / "column.bin").write_bytes(bytes(range(256)) * 100)
    subprocess.run([build("cc", folder / "manual.c", "-std=c99")], cwd=folder, check=True)


# The one whole program is built against the installed files, in tests/vlink.
FRAGMENTS = [block for block in to_run("cpp") if not (block.page.stem == "vlink" and "main()" in block.code)]


@pytest.fixture(scope="module")
def cpp_blocks(disk):
    """One program with a function for each block, since the headers take most of the time to compile."""
    includes, functions = [f'#include "{Path(__file__).with_name("context.hpp")}"'], []
    for block in FRAGMENTS:
        includes += re.findall(r"^#include.*", block.code, re.MULTILINE)
        body = re.sub(r"^#include.*", "", block.code, flags=re.MULTILINE)
        functions.append(f'{{"{block}", [] {{\n#line {block.line} "{block.page}"\n{body}}}}},')
    main = "int main(int, char** names) { return run(names[1], {" + "\n".join(functions) + "}); }"
    (disk / "manual.cpp").write_text("\n".join([*includes, main]))
    flags = ["-std=c++20", f"-I{ROOT}/hw/vlink/include", "-Wl,--no-as-needed"]
    return build("c++", disk / "manual.cpp", *flags, "-lmemferry_malloc", "-lmemferry_vlink")


@pytest.mark.parametrize("block", FRAGMENTS, ids=str)
def test_cpp(block, cpp_blocks, folder):
    result = subprocess.run([cpp_blocks, str(block)], cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode == 77:
        assert re.search('gpu:|card:|/dev/dax|"dsa"|"gpu"', block.code), result.stderr
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr


def test_the_commands_that_the_manual_names_take_their_options():
    commands = typer.main.get_command(app).commands
    checked = 0
    for page in PAGES:
        spans = re.findall(r"`(memferry [^`]*)`", FENCE.sub("", page.read_text()))
        scripts = "\n".join(block.code for block in blocks_of(page) if block.language == "sh")
        scripts = re.sub("#.*", "", scripts)
        for line in spans + re.findall(r"(?:^|[ /])(memferry [^#|\n]*)", scripts, re.MULTILINE):
            _, name, *words = shlex.split(line.partition(" -- ")[0])
            if name.startswith("--"):
                continue
            assert name in commands, f"{page.name}: {line}"
            known = {option for parameter in commands[name].params for option in parameter.opts}
            options = {word.strip("[]") for word in words if word.lstrip("[").startswith("--")}
            assert options <= {*known, "--help"}, f"{page.name}: {line}"
            if name == "bench" and words and words[0].isalpha():
                assert words[0] in NAMES, f"{page.name}: {line}"
            checked += 1
    assert checked > 30


def test_the_page_on_the_command_has_every_option_and_bench():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`memferry {name}" in (ROOT / "docs/command.md").read_text()
        for option in (option for parameter in command.params for option in parameter.opts):
            assert not option.startswith("--") or re.search(rf"{option}\b", manual), f"{name} {option}"
    assert not [name for name in NAMES if f"`{name}`" not in (ROOT / "docs/command.md").read_text()]


def anchors_of(page):
    """Return the ids that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def test_links_resolve():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link, target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_readme_links_every_page():
    linked = {target for _, target, _ in links_of(ROOT / "README.md")}
    assert not {*ROOT.glob("docs/*.md")} - linked


def test_the_files_that_the_manual_names_exist():
    folders = "|".join(("bench", "examples", "hw", "include", "python", "scripts", "src", "tests"))
    named = {
        (page.name, path)
        for page in ROOT.glob("docs/*.md")
        for path in re.findall(rf"`((?:{folders})/[a-z0-9_./-]+)[` ]", page.read_text())
    }
    assert len(named) > 20
    assert not [(page, path) for page, path in named if not (ROOT / path).exists()]
