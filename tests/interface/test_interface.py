"""The lists beside this file hold what is promised; docs/compatibility.md says how to add to them."""

import os
import shutil
from pathlib import Path

import from_headers
import from_python
import pytest
from entries import broken

HERE = Path(__file__).parent
ROOT = HERE.parent.parent

needs_clang = pytest.mark.skipif(not shutil.which(from_headers.CLANG), reason="needs `make tools`")


def check(name, entries):
    path = HERE / f"{name}.txt"
    promised = path.read_text().splitlines()
    gone = broken(promised, entries)
    assert not gone, "\n".join(["Programs rely on these, which are gone or changed:", *gone])
    lines = list(dict.fromkeys(map(str, entries)))
    if os.environ.get("ADD_PUBLIC_NAMES"):
        path.write_text("".join(f"{line}\n" for line in lines))
    else:
        new = [line for line in lines if line not in promised]
        assert not new, "\n".join(["Make these private, or promise them with ADD_PUBLIC_NAMES=1:", *new])


def test_python():
    check("python", list(from_python.package()))


def test_the_command(folder):
    check("command", [*from_python.command(ROOT), *from_python.json_keys(folder)])


@needs_clang
def test_c_and_cpp():
    of_c, of_cpp = from_headers.entries(ROOT / "include")
    check("c", of_c)
    check("cpp", of_cpp)


@needs_clang
def test_a_change_to_a_header_breaks_a_promise_unless_it_only_adds(folder):
    (folder / "memferry").mkdir()
    (folder / "memferry/memferry.h").write_text("")
    header = """
        struct memferry_tile { int start; };
        struct memferry_options { int struct_size; };
        namespace memferry {
        struct Options { int size = 1; };
        enum class Kind { one };
        class Engine { public: virtual void submit(int) = 0; private: int hidden; };
        int copy(int to, int from = 0);
        namespace detail { int inner(); }
        }"""

    def entries_of(text):
        (folder / "memferry/all.hpp").write_text(text)
        of_c, of_cpp = from_headers.entries(folder)
        return of_c + of_cpp

    promised = list(map(str, entries_of(header)))
    for old, new, breaks in [
        ("int from = 0", "int source = 0, bool more = false", False),
        ("size = 1;", "size = 1; int more;", False),
        ("struct_size;", "struct_size; int more;", False),
        ("one }", "one, two }", False),
        ("int hidden", "long hidden", False),
        ("int inner()", "void inner(int)", False),
        ("int from = 0", "int from", True),
        ("int from = 0", "int from = 1", True),
        ("int to", "long to", True),
        ("int copy", "int move", True),
        ("int size", "int first; int size", True),
        ("int start;", "int start; int more;", True),
        ("{ one", "{ zero, one", True),
        ("submit(int)", "submit(int, int = 0)", True),
        ("public:", "public: virtual void more() = 0;", True),
    ]:
        assert bool(broken(promised, entries_of(header.replace(old, new)))) == breaks, new


def test_the_reference_has_every_name_with_its_arguments():
    page = (ROOT / "docs/api.md").read_text()
    shown = page.replace(", ...)", ") and **").replace("chunk_size='64KiB'", "chunk_size=CHUNK_SIZE")
    lines = (HERE / "python.txt").read_text().splitlines()
    classes = [line.split()[1] for line in lines if line.startswith("class mf.")]
    calls = [
        line
        for line in lines
        if line.startswith("mf.") and line.split("(")[0].rpartition(".")[0] not in classes
    ]
    headers = [
        line[10:-1] for line in (HERE / "cpp.txt").read_text().splitlines() if line.startswith("#include")
    ]
    assert len(calls) > 40
    assert [name for name in (*classes, *calls, *headers) if name not in shown] == []
