"""Write the C and SystemVerilog headers and the manual's tables from interface.toml.

With --check, write nothing and fail if one of them is stale.
"""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CARD = Path(__file__).parent
NOTICE = "Written by hw/card/generate.py from interface.toml. Edit that."

Table = dict[str, Any]


def values(interface: Table) -> Iterator[tuple[str, int, str]]:
    """Yield each constant, enumerator and register offset as its name, value and meaning."""
    for name, (value, doc) in interface["constants"].items():
        yield name, value, doc
    for enum, members in interface["enums"].items():
        for name, (value, doc) in members.items():
            yield f"{enum.upper()}_{name}", value, doc
    for name, register in interface["registers"].items():
        yield f"REG_{name}", register["offset"], f"{register['access']}: {register['doc']}"


def fields(*groups: Table) -> Iterator[tuple[str, int, int]]:
    """Yield each field as its full name, lowest bit and width."""
    for group in groups:
        for owner, layout in group.items():
            for name, (low, width) in layout.get("fields", {}).items():
                yield f"{owner}_{name}".upper(), low, width


def c_header(interface: Table) -> Iterator[str]:
    """Yield the lines of a header for both the kernel and user space."""
    yield f"/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0 */\n/* {NOTICE} */"
    yield "#ifndef MEMFERRY_CARD_INTERFACE_H\n#define MEMFERRY_CARD_INTERFACE_H\n\n#include <linux/types.h>\n"
    for name, value, doc in values(interface):
        yield f"#define MFC_{name} {value:#x}U /* {doc} */"
    yield "\n/* MFC_PUT(MMU_PAGE, 3) places a value in its field; MFC_GET(MMU_PAGE, word) takes it out. */"
    yield "#define MFC_PUT(field, value) (((__u64)(value) << MFC_##field##_SHIFT) & MFC_##field##_MASK)"
    yield "#define MFC_GET(field, word) (((word) & MFC_##field##_MASK) >> MFC_##field##_SHIFT)\n"
    for name, low, width in fields(interface["registers"], interface["words"]):
        yield f"#define MFC_{name}_SHIFT {low}\n#define MFC_{name}_MASK {((1 << width) - 1) << low:#x}ULL"
    for name, record in interface["records"].items():
        yield f"\n/* {record['doc']} */\nstruct mfc_{name} {{"
        yield from (f"\t__u{width} {field};" for field, (_, width) in record["fields"].items())
        yield "};"
    yield "\n#endif"


def verilog_header(interface: Table) -> Iterator[str]:
    """Yield the lines that card_pkg includes."""
    yield f"// {NOTICE}\n// verilator lint_off UNUSEDPARAM"
    for name, value, _ in values(interface):
        yield f"localparam int {name} = 'h{value:x};"
    for name, low, width in fields(interface["registers"], interface["words"], interface["records"]):
        yield f"localparam int {name}_LOW = {low};\nlocalparam int {name}_BITS = {width};"
    yield "// verilator lint_on UNUSEDPARAM"


def tables(interface: Table) -> Iterator[str]:
    """Yield the lines of the manual's tables."""

    def bits(layout: Table) -> str:
        return ", ".join(
            f"`{name}` {low + width - 1}:{low}" for name, (low, width) in layout.get("fields", {}).items()
        )

    yield "| offset | register | access | meaning | fields |\n|---|---|---|---|---|"
    for name, register in interface["registers"].items():
        cells = f"{register['offset']:#05x}", f"`{name}`", register["access"], register["doc"], bits(register)
        yield f"| {' | '.join(cells)} |"
    yield "\n| in host memory | where | fields |\n|---|---|---|"
    for name, record in (interface["records"] | interface["words"]).items():
        yield f"| {name.replace('_', ' ')} | {record['doc']} | {bits(record)} |"
    for enum, members in interface["enums"].items():
        yield f"\n| {enum} | name | meaning |\n|---|---|---|"
        yield from (f"| {value} | `{name}` | {doc} |" for name, (value, doc) in members.items())


def main() -> None:
    """Write or check the three files."""
    interface = tomllib.loads((CARD / "interface.toml").read_text())
    manual = CARD.parents[1] / "docs/card-hardware.md"
    generated = "\n".join(tables(interface))
    wanted = {
        CARD / "include/memferry_card_interface.h": "\n".join(c_header(interface)) + "\n",
        CARD / "rtl/card_interface.svh": "\n".join(verilog_header(interface)) + "\n",
        manual: re.sub(
            r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)", generated + "\n", manual.read_text()
        ),
    }
    for path, text in wanted.items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is stale; run {__file__}")


if __name__ == "__main__":
    main()
