"""What the Python tests share."""

import contextlib
import ctypes
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from memferry import _core
from memferry.cli.bench.race import evict, resident_bytes

__all__ = [
    "counting_reads",
    "evict",
    "place_or_skip",
    "resident_bytes",
    "run_python",
    "save_cold",
    "small_disk",
    "write_arrow",
]


def place_or_skip(name):
    """Return the full name of a device, or `name` for another place. Skip the test if it is missing."""
    try:
        found = _core.find_place(name)
    except ValueError as error:
        pytest.skip(str(error))
    return found.name if found.kind in ("gpu", "cl") else name


def save_cold(path, array):
    np.save(path, array)
    evict([path])
    return path


def write_arrow(path, table, *, rows=None, stream=False, compression=None, cold=True):
    """Write an Arrow file, with batches of at most `rows` rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with (pa.ipc.new_stream if stream else pa.ipc.new_file)(path, table.schema, options=options) as writer:
        writer.write_table(table, rows)
    if cold:
        evict([path])
    return path


def _page_in_libraries():
    """Code that has not run yet, or that the kernel has reclaimed, would be read from the disk."""
    populate_read = 22
    madvise = ctypes.CDLL(None).madvise
    for found in re.finditer(
        r"^(\w+)-(\w+) r.*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE
    ):
        start, end = int(found[1], 16), int(found[2], 16)
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), populate_read)


@contextlib.contextmanager
def counting_reads():
    """Give an object whose `bytes` ends up as what the block had from the disk."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split("read_bytes: ")[1].split()[0])

    _page_in_libraries()
    counter, before = types.SimpleNamespace(), so_far()
    yield counter
    counter.bytes = so_far() - before


def run_python(code, *arguments, prefix=(), env=None):
    """Run `code` in a process of its own, which must end well and in silence, and return what it printed."""
    code = "import os, sys, numpy as np, memferry as mf\n" + textwrap.dedent(code)
    command = [*prefix, sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def small_disk(folder):
    """Return a command prefix under which `folder` is a 1 MiB tmpfs, in a mount namespace of its own."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', str(folder)]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    return prefix
