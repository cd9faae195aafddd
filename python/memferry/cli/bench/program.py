"""Runs the C++ bench programs, whose side of this is bench/harness.hpp."""

import collections
import signal
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from memferry import _core
from memferry.cli.bench.race import Row


def program_path(bench: str) -> Path:
    return Path(_core.__file__).parent / "libexec" / f"bench_{bench}"


def run_program(bench: str, parts: Iterable[Mapping[str, object]] = (), /, **arguments: object) -> list[Row]:
    """Run bench/`bench`.cpp with NAME=VALUE for each argument, and then for those of each part."""
    words = _words(arguments) + [word for part in parts for word in ("--", *_words(part))]
    program = program_path(bench)
    result = subprocess.run([program, *words], capture_output=True, text=True, check=False)
    if result.returncode:
        cause = signal.strsignal(-result.returncode) if result.returncode < 0 else result.stderr
        raise OSError(f"the {bench} bench failed: {cause}")
    samples = collections.defaultdict(list)
    for line in result.stdout.splitlines():
        case, who, unit, value = line.split("\t")
        samples[case, who, unit].append(float(value))
    return [Row.of(bench, *key, values) for key, values in samples.items()]


def _words(arguments: Mapping[str, object]) -> list[str]:
    """Return a word for each argument but None, or for each item of one that is a list."""
    return [
        f"{name}={int(item) if isinstance(item, bool) else item}"
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]
