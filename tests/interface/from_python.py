"""The public names of the package, and the command's arguments, flags and settings."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.feather
import typer
from entries import Entry, signature

import memferry
from memferry.cli import probe
from memferry.cli.bench.race import Row
from memferry.cli.main import app
from memferry.device.places import DeviceInfo
from memferry.query.plan import ROUTES

MODULES = ["", ".codec", ".codec.numcodecs", ".codec.zarr", ".cluster", ".cluster.transfer"]

# Public calls return these. Their members are promised, but not their modules or constructors.
RESULTS = {
    "_core": ["CacheStats", "StreamStats"],
    "arena": ["ArenaStats"],
    "cluster.run": ["Finished"],
    "cluster.transfer.batches": ["Stats"],
    "device.places": ["DeviceInfo", "DeviceMemory"],
    "flow.graph": ["EdgeStats"],
    "flow.kernels": ["Chain", "Kernel"],
    "move": ["LeftBehind", "MigrationReport", "Plan"],
    "query.plan": ["ScanPlan"],
}
MADE_BY_MEMFERRY = {"DeviceArray", "Entry", "PackedArray", "RemoteArray", "Run", "Scan", "Stream"}

_UNPROMISED = {"__init__", "__post_init__", "__del__", "__repr__", "__reduce__", "__slots__"}


def package() -> Iterator[Entry]:
    for suffix in MODULES:
        module = importlib.import_module(f"memferry{suffix}")
        for name in module.__all__:
            path, value = f"mf{suffix}.{name}", getattr(module, name)
            if inspect.ismodule(value):
                yield Entry(f"module {path}")
            elif inspect.isclass(value):
                yield from _class(path, value, is_made=name not in MADE_BY_MEMFERRY)
            else:
                yield _function(path, _definition(value))
    for home, names in RESULTS.items():
        for name in names:
            yield from _class(name, getattr(importlib.import_module(f"memferry.{home}"), name), is_made=False)


def command(root: Path) -> Iterator[Entry]:
    top: Any = typer.main.get_command(app)
    for name, one in {"": top, **top.commands}.items():
        head = f"memferry {name}".strip()
        required = [flag.opts[0] for flag in one.params if flag.param_type_name == "option" and flag.required]
        arguments = [
            (argument.metavar, argument.required)
            for argument in one.params
            if argument.param_type_name == "argument"
        ]
        yield signature(head, arguments, "".join(f" needs {flag}" for flag in required))
        for option in one.params:
            if option.param_type_name == "option":
                yield from _option(head, option)
    sources = (
        path
        for top in ("src", "python")
        for path in (root / top).rglob("*")
        if path.suffix in (".cpp", ".py")
    )
    for path in sorted(sources):
        for setting in re.findall(
            r'(?:getenv\(|from_environment\(|envvar=)"(MEMFERRY_\w+)"', path.read_text()
        ):
            yield Entry(f"${setting}")


def json_keys(folder: Path) -> Iterator[Entry]:
    pa.feather.write_feather(pa.table({"a": [1]}), folder / "t")
    samples = {
        "probe --json": probe._report(),
        "query --explain --format json": [
            dataclasses.asdict(memferry.explain("from t", {"t": folder / "t"})[0])
            | {"routes": ROUTES, "reasons": {}}
        ],
        "bench --json": [dict.fromkeys(field.name for field in dataclasses.fields(Row))],
    }
    # These depend on the machine.
    samples["probe --json"]["devices"] = [
        dict.fromkeys(field.name for field in dataclasses.fields(DeviceInfo))
    ]
    samples["probe --json"]["profile"]["values"] = {}
    for name, sample in samples.items():
        yield from (Entry(f"memferry {name} gives {path}") for path in sorted(set(_paths(sample, ""))))


def _paths(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _paths(inner, f"{path}[]")


def _option(head: str, option: Any) -> Iterator[Entry]:
    for flag in option.opts:
        if option.is_flag:
            yield Entry(f"{head} {flag}")
        else:
            default = "" if option.default in (None, "") else f" = {option.default}"
            kind = option.type_descriptor.annotation
            choices = tuple(str(one.value) for one in kind) if isinstance(kind, enum.EnumType) else ()
            yield Entry(f"{head} {flag} <", choices, ">" + "..." * option.multiple + default)


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    """Return those of its source, or for the extension those of its stub."""
    native = module == "memferry._core"
    path = (
        Path(memferry.__file__).with_name("_core.pyi") if native else importlib.import_module(module).__file__
    )
    return ast.parse(Path(str(path)).read_text()).body


def _definition(value: Any) -> Any:
    # The extension's exception carries the name of the module that shows it.
    home = "memferry._core" if value is memferry.codec.FrameError else value.__module__
    return [node for node in _statements(home) if getattr(node, "name", "") == value.__name__][-1]


def _class(path: str, value: type, *, is_made: bool) -> Iterator[Entry]:
    node = _definition(value)
    bases = [base.__name__ for base in value.__bases__ if base is not object]
    yield Entry(f"class {path}" + "".join(f" : {base}" for base in bases if base != "Splittable"))

    fields = [one for one in node.body if isinstance(one, ast.AnnAssign)]
    attributes = {ast.unparse(field.target) for field in fields}
    if is_made and fields and "__dataclass_fields__" in vars(value):
        yield signature(path, [_parameter(ast.unparse(one.target), one.value) for one in fields])
    for method in (one for one in node.body if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)):
        stored = (
            one
            for one in ast.walk(method)
            if isinstance(one, ast.Attribute) and isinstance(one.ctx, ast.Store)
        )
        attributes |= {one.attr for one in stored if ast.unparse(one.value) == "self"}
        if any(ast.unparse(one).endswith("property") for one in method.decorator_list):
            attributes.add(method.name)
        elif method.name == "__init__" and is_made:
            yield _function(path, method)
        elif _is_public(method.name):
            assert hasattr(value, method.name), (
                f"the stub has {path}.{method.name}, but the extension does not"
            )
            yield _function(f"{path}.{method.name}", method)
    yield from (Entry(f"{path}.{name}") for name in sorted(attributes) if _is_public(name))


def _is_public(name: str) -> bool:
    return name not in _UNPROMISED and (name.endswith("__") or not name.startswith("_"))


def _parameter(name: str, default: ast.expr | None) -> tuple[str, bool]:
    return (name, True) if default is None else (f"{name}={ast.unparse(default)}", False)


def _function(path: str, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Entry:
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    listed = [_parameter(one.arg, default) for one, default in zip(positional, defaults, strict=True)]
    if given.posonlyargs:
        listed.insert(len(given.posonlyargs), ("/", False))
    if given.vararg or given.kwonlyargs:
        listed.append((f"*{given.vararg.arg if given.vararg else ''}", False))
    listed += map(_parameter, (one.arg for one in given.kwonlyargs), given.kw_defaults)
    return signature(
        path, [one for one in listed if one[0] not in ("self", "cls")], " and **" if given.kwarg else ""
    )
