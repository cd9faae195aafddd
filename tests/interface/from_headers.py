"""The public declarations of the installed headers, from Clang's syntax tree."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entries import Entry, signature

CLANG = "clang++-22"
Node = dict[str, Any]

_FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl")
_PRIVATE_TYPE = re.compile(r"(^| \(|, )(const )?detail::")


def entries(include: Path) -> tuple[list[Entry], list[Entry]]:
    """Return those of C and of C++."""
    paths = sorted(path.relative_to(include) for path in include.rglob("*.h*"))
    headers = [path for path in paths if "detail" not in path.parts]
    lines = "".join(f"#include <{path}>\n" for path in headers)
    source = _clang(lines.encode(), "-E", "-P", f"-I{include}")
    tree = _clang(
        source, "-fsyntax-only", "-w", "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=memferry"
    )

    macros = re.findall(
        r"^#define MEMFERRY_\w+ .+", (include / "memferry/memferry.h").read_text(), re.MULTILINE
    )
    of_c = [Entry(macro) for macro in macros]
    of_cpp = [Entry(f"#include <{path}>") for path in headers]
    reader = _Reader(source)
    for node in json.loads(b"[" + tree.replace(b"\n}\n{", b"\n},\n{") + b"]"):
        if node["kind"] == "NamespaceDecl":
            of_cpp += reader.members(node, "")
        elif node["name"].startswith("memferry_"):
            of_c += map(_fixed_in_size, reader.declaration(node, ""))
    return of_c, of_cpp


def _clang(source: bytes, *options: str) -> bytes:
    command = [CLANG, "-std=c++20", "-xc++", *options, "-"]
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, check=True).stdout


def _fixed_in_size(entry: Entry) -> Entry:
    """A compiled caller holds the size of a C struct, so only one that tells its size can grow."""
    grows = not entry.head.startswith("struct") or any("struct_size" in item for item in entry.items)
    return entry if grows else Entry(str(entry))


def _short(text: str) -> str:
    return re.sub(r" ([*&])", r"\1", re.sub(r"\b(std|memferry)::", "", " ".join(text.split())))


def _type(node: Node) -> str:
    return re.sub(r"typename [^,]*detail::.*?::type", "_", _short(node["type"]["qualType"]))


def _children(node: Node, *kinds: str) -> list[Node]:
    return [child for child in node.get("inner", ()) if child.get("kind") in kinds]


def _visible(node: Node) -> Iterator[Node]:
    access = "private" if node.get("tagUsed") == "class" else "public"
    for child in node.get("inner", ()):
        if child["kind"] == "AccessSpecDecl":
            access = child["access"]
        elif access != "private" and not child.get("isImplicit") and not child.get("explicitlyDeleted"):
            yield child


class _Reader:
    def __init__(self, source: bytes) -> None:
        self._source = source

    def members(self, node: Node, scope: str) -> Iterator[Entry]:
        for child in _visible(node):
            yield from self.declaration(child, scope)

    def declaration(self, node: Node, scope: str, template: str = "") -> Iterator[Entry]:
        kind, name = node["kind"], node.get("name", "")
        if name == "detail" or _PRIVATE_TYPE.search(node.get("type", {}).get("qualType", "")):
            return
        if kind == "NamespaceDecl":
            yield from self.members(node, f"{scope}{name}::")
        elif kind in ("ClassTemplateDecl", "FunctionTemplateDecl", "TypeAliasTemplateDecl"):
            parameters = _children(node, "TemplateTypeParmDecl", "NonTypeTemplateParmDecl")
            texts = (self._text(one) for one in parameters if not one.get("isImplicit"))
            template = "<" + re.sub(r"detail::\w+", "_", ", ".join(texts)) + ">"
            for pattern in _children(node, "CXXRecordDecl", "TypeAliasDecl", *_FUNCTIONS)[:1]:
                yield from self.declaration(pattern, scope, template)
        elif kind == "CXXRecordDecl" and node.get("completeDefinition"):
            yield from self._record(node, scope, template)
        elif kind in _FUNCTIONS:
            yield self._function(node, scope, template)
        elif kind == "EnumDecl":
            values = tuple(map(self._text, _children(node, "EnumConstantDecl")))
            yield Entry(f"enum {scope}{name} {{", values, "}")
        elif kind in ("TypeAliasDecl", "TypedefDecl"):
            yield Entry(f"using {scope}{name}{template} = {_type(node)}")
        elif kind == "VarDecl":
            yield Entry(f"{_type(node)} {scope}{name}")
        elif kind == "ConceptDecl":
            yield Entry(f"concept {scope}{name}")

    def _record(self, node: Node, scope: str, template: str) -> Iterator[Entry]:
        name = scope + node["name"]
        bases = "".join(f" : {_type(base)}" for base in node.get("bases", ()) if base["access"] == "public")
        fields = [
            one for one in _visible(node) if one["kind"] == "FieldDecl" and "detail::" not in _type(one)
        ]
        # A new pure function would break every subclass, so they are all part of the head.
        pure = ", ".join(one["name"] for one in node.get("inner", ()) if one.get("pure"))
        head = f"{node['tagUsed']} {name}{template}{bases}" + (f" [pure: {pure}]" if pure else "")
        items = tuple(f"{_type(one)} {one['name']}{self._default(one)}" for one in fields)
        yield Entry(head + " {", items, "}")
        yield from self.members(node, f"{name}::")

    def _function(self, node: Node, scope: str, template: str) -> Entry:
        parameters = _children(node, "ParmVarDecl")
        result, qualifiers = re.fullmatch(r"(.*?) ?\(.*\)([^()]*)", _type(node)).groups()  # type: ignore[union-attr]
        name = re.sub(r"<.+>$", "", node["name"])
        head = f"{scope}{name}{template}"
        if node["kind"] != "CXXConstructorDecl":
            head = f"{result} {head}"
        if node.get("virtual") or (node.get("storageClass") == "static" and scope):
            head = f"{'virtual' if node.get('virtual') else 'static'} {head}"
        # An overrider repeats every parameter, so a virtual function can gain none.
        listed = [
            (_type(one) + self._default(one), "init" not in one or "virtual" in node) for one in parameters
        ]
        return signature(head, listed, qualifiers)

    def _default(self, node: Node) -> str:
        if "init" not in node and not node.get("hasInClassInitializer"):
            return ""
        whole = self._text(node)
        return " = " + (whole.rpartition(" = ")[2] if " = " in whole else whole[whole.index("{") :])

    def _text(self, node: Node) -> str:
        # Half of a `>>` counts as a macro.
        begin, end = (edge.get("expansionLoc", edge) for edge in node["range"].values())
        return _short(self._source[begin["offset"] : end["offset"] + end["tokLen"]].decode())
