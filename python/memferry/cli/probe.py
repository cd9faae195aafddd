"""`memferry probe`."""

import dataclasses
import json
import tempfile
from typing import Any

import memferry
from memferry import _core
from memferry._core import format_size
from memferry.base import scratch_folder
from memferry.cli import display

_LARGE_COPY = 64 << 20
_SPLITS = ("", "round_robin", "push_pull", "all")  # As in Split.


def run(*, measure: bool, explain: bool, as_json: bool) -> None:
    if measure:
        from memferry.cli.measure import measure_profile

        _core.save_profile(measure_profile())
    report = _report()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
        if explain:
            _print_reasons(report["routes"])


def _report() -> dict[str, Any]:
    machine = memferry.machine()
    persistent, refusals = _persistent_places()
    devices, more_refusals = _devices()
    on_devices = [_core.find_place(device["place"]) for device in devices]
    places = [*machine.places, *persistent, *on_devices, *map(_core.find_place, ("packed", "file"))]
    fields = ("name", "kind", "capacity", "node", "cpus", "bandwidth", "latency_ns")
    return {
        "threads": machine.threads,
        "memory": machine.memory,
        "places": [{field: getattr(place, field) for field in fields} for place in places],
        "devices": devices,
        "names": {name: _core.find_place(name).name for name in ("local", "fast", "big")},
        "engines": [
            {"name": name, "available": reason is None, "description": description, "why_unavailable": reason}
            for name, description, reason in _core.engines()
        ],
        "routes": [_route(dst, src) for src in places for dst in places],
        "restrictions": [*_restrictions(places[-1]), *refusals, *more_refusals],
        "profile": _profile(),
    }


def _persistent_places() -> tuple[list[memferry.Place], list[str]]:
    """Return those that can be used, and why each other one cannot."""
    places, refusals = [], []
    for name in [*_core.persistent_places(), *_core.card_places()]:
        try:
            places.append(_core.find_place(name))
        except (OSError, ValueError) as error:
            refusals.append(str(error))
    return places, refusals


def _devices() -> tuple[list[dict[str, Any]], list[str]]:
    """Return those whose driver starts, and why each other one is listed but cannot be used."""
    devices, refusals = [], []
    for device in memferry.devices():
        try:
            _core.find_place(device.place)
            devices.append(dataclasses.asdict(device))
        except (OSError, ValueError) as error:
            refusals.append(str(error))
    return devices, refusals


def _route(dst: memferry.Place, src: memferry.Place) -> dict[str, Any]:
    engines, threads, split, why = _core.plan(dst, src, _LARGE_COPY)
    prefetch, copy_threads, why_prefetch = _core.advise(dst, src)
    return {
        "from": src.name,
        "to": dst.name,
        "engines": engines,
        "threads": threads or None,
        "split": _SPLITS[split] or None,
        "why": why,
        "prefetch": {"pays": prefetch, "threads": copy_threads or None, "why": why_prefetch}
        if dst.node is not None
        else None,
    }


def _print_reasons(routes: list[dict[str, Any]]) -> None:
    for route in routes:
        threads = route["threads"] and f"threads: {route['threads']}"
        split = route["split"] and f"split: {route['split']}"
        how = ", ".join(filter(None, (" then ".join(route["engines"]) or "none", threads, split)))
        print(f"\n{route['from']} to {route['to']}\n  copy      {how}: {route['why']}")
        if prefetch := route["prefetch"]:
            start = f", on {prefetch['threads']} of the cores at first" if prefetch["threads"] else ""
            print(f"  prefetch  {'yes' + start if prefetch['pays'] else 'no'}: {prefetch['why']}")


def _restrictions(files: memferry.Place) -> list[str]:
    found = []
    if reason := _core.why_no_placement():
        found.append(f"{reason}; only the local node can be asked for")
    if reason := _core.why_no_migration():
        found.append(f"migrate cannot move pages: {reason}")
    try:
        with tempfile.NamedTemporaryFile(dir=scratch_folder()) as sample:
            if not _core.File.open(sample.name).has_direct_io:
                found.append(f"{files.name} has no O_DIRECT, so its reads go through the page cache")
    except OSError as error:
        found.append(f"{files.name} cannot be written ({error.strerror}); set TMPDIR to a folder that can")
    return found


def _profile() -> dict[str, Any]:
    path = _core.profile_path()
    try:
        return {"path": str(path), "values": _core.load_profile(), "problem": None}
    except FileNotFoundError:
        problem = "not measured, so defaults apply; run `memferry probe --measure`"
    except (OSError, ValueError) as error:
        problem = str(error)
    return {"path": str(path), "values": {}, "problem": problem}


def _print(report: dict[str, Any]) -> None:
    print(f"{report['threads']} threads, {format_size(report['memory'])} of memory\n")
    display.print_table(
        ["place", "capacity", "cpus", "bandwidth", "latency", "also named"],
        (
            [
                place["name"],
                format_size(place["capacity"]),
                len(place["cpus"]) or "",
                f"{place['bandwidth'] / 1e9:.0f} GB/s" if place["bandwidth"] else "",
                f"{place['latency_ns']} ns" if place["latency_ns"] else "",
                ", ".join(name for name, meant in report["names"].items() if meant == place["name"]),
            ]
            for place in report["places"]
        ),
        right=range(1, 5),
    )
    if report["devices"]:
        print()
        display.print_table(
            ["device", "model", "nearest node"],
            (
                [one["place"], one["model"], "unknown" if one["near_node"] is None else one["near_node"]]
                for one in report["devices"]
            ),
        )
    print()
    display.print_table(
        ["engine", "state"],
        ([one["name"], one["why_unavailable"] or one["description"]] for one in report["engines"]),
    )
    print()
    display.print_table(
        ["from", "to", "route"],
        ([one["from"], one["to"], ", staging, ".join(one["engines"]) or "none"] for one in report["routes"]),
    )
    for restriction in report["restrictions"]:
        print(f"\nRestricted: {restriction}")
    print(f"\nProfile: {report['profile']['problem'] or report['profile']['path']}")
    for name, value in report["profile"]["values"].items():
        print(f"  {name} = {value:.4g}")
