"""The libraries export what their headers declare, and nothing else."""

import collections
import re
import subprocess
from pathlib import Path

import pytest

from memferry import __version__, _core

ROOT = Path(__file__).parent.parent
PACKAGE = Path(_core.__file__).parent
# The package's libraries lie in it once it is installed, and otherwise at the top of its build tree.
INSTALLED = (PACKAGE / "libmemferry.so.0").exists()
SHIPPED = PACKAGE if INSTALLED else PACKAGE.parent.parent
WITH_TESTS = ROOT / "build/release"
LIBRARIES = pytest.mark.parametrize(
    ("library", "headers", "sources"),
    [("libmemferry.so.0", "include", "src"), ("libmemferry_vlink.so.0", "hw/vlink/include", "hw/vlink/sim")],
)
OF_CPP = f"MEMFERRY_CXX_{__version__}"
SYMBOL = re.compile(r"^[0-9a-f ]{16} ([^A]) (.*?)(?:@@?(MEMFERRY\S+))?$", re.MULTILINE)
NAME = re.compile(r"(?:[a-z ]+ for )?memferry::((?:\w+::)*)~?(\w+)")


def symbols(path, *options):
    """The kind, name and version of each dynamic symbol."""
    return SYMBOL.findall(subprocess.check_output(["nm", "-DC", *options, path], text=True))


def code_under(folder):
    text = "".join(path.read_text() for path in (ROOT / folder).rglob("*.[ch]pp"))
    return re.sub(r"//.*", "", text)


def types_defined_in(code):
    return set(re.findall(r"\b(?:class|struct) (?:\[\[.*?\]\] |alignas\S+ )?(\w+)[^;(),>]*?[{<]", code))


def owner_of(symbol):
    """The innermost class of a member, or else the name of the function, variable or type itself."""
    scopes, name = NAME.match(symbol).groups()
    classes = re.findall(r"\b[A-Z]\w*", scopes)
    return classes[-1] if classes and not name[0].isupper() else name


@LIBRARIES
def test_every_exported_name_is_in_a_public_header(library, headers, sources):
    code = code_under(headers)
    types, words = types_defined_in(code), set(re.findall(r"\w+", code))
    exported = symbols(SHIPPED / library, "--defined-only")
    versions = {version for _, name, version in exported if not name.startswith("memferry_")}
    assert versions <= {OF_CPP, "MEMFERRY_PRIVATE", *([] if INSTALLED else ["MEMFERRY_TESTS"])}
    public = {name for kind, name, version in exported if version == OF_CPP and kind not in "bdrt"}
    owners = {owner_of(name) for name in public if not name.startswith(("memferry_", "__sanitizer_cov"))}
    assert len(owners) > 5
    assert {name for name in owners if name not in (types if name[0].isupper() else words)} == set()


def test_each_function_of_c_has_the_version_that_it_came_with():
    declared = re.findall(
        r"^\w.*?\b(memferry_\w+)\(", (ROOT / "include/memferry/memferry.h").read_text(), re.M
    )
    exported = symbols(SHIPPED / "libmemferry.so.0", "--defined-only")
    versions = {
        name: version for _, name, version in exported if name.startswith("memferry_") and version != OF_CPP
    }
    assert versions.keys() == set(declared)
    assert collections.Counter(versions.values()) == {"MEMFERRY_0.1": 46}


@LIBRARIES
@pytest.mark.skipif(
    not (WITH_TESTS / "libmemferry_vlink.so.0").exists(), reason="needs the release preset's build"
)
def test_nothing_that_a_public_header_declares_is_hidden(library, headers, sources):
    public, private = code_under(headers), code_under(sources)
    declared = types_defined_in(public) - types_defined_in(private)
    declared |= set(re.findall(r"^\w[^(\n]* (\w+)\(.*;$", public.replace("[[nodiscard]] ", ""), re.MULTILINE))
    private_headers = "".join(path.read_text() for path in (ROOT / sources).rglob("*.hpp"))
    declared -= set(re.findall(r"\b([a-z]\w*)\(", private_headers))
    hidden = {
        name
        for kind, name, version in symbols(WITH_TESTS / library, "--defined-only")
        if version == "MEMFERRY_TESTS" and kind in "TBDRu" and NAME.match(name)
    }
    assert hidden
    assert {name for name in hidden if owner_of(name) in declared and "::State::" not in name} == set()


def test_the_package_needs_nothing_that_only_the_tests_get():
    """A variable of an inline function would not even fail to link: each library would have its own."""
    libraries = [SHIPPED / "libmemferry.so.0", SHIPPED / "libmemferry_vlink.so.0"]
    offered = {
        name
        for library in libraries
        for _, name, version in symbols(library, "--defined-only")
        if version != "MEMFERRY_TESTS"
    }
    hidden_variables = {
        name
        for kind, name, version in (symbols(WITH_TESTS / libraries[0].name) if WITH_TESTS.exists() else ())
        if kind == "u" and version == "MEMFERRY_TESTS" and "::k" not in name
    }
    users = {*SHIPPED.glob("libmemferry_*.so*"), Path(_core.__file__), *PACKAGE.glob("libexec/*")}
    for user in users:
        found = symbols(user)
        needed = {name for kind, name, _ in found if kind == "U" and "memferry::" in name}
        assert needed - offered == set(), user
        assert hidden_variables & {name for _, name, _ in found} == set(), user
