"""`memferry run`: becomes another program, with its heap at a place."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from memferry import _core

_LIBRARY = Path(_core.__file__).parent / "libmemferry_malloc.so.0"


def run(command: Sequence[str], place: str, capacity: str | None, spill_to: str | None) -> NoReturn:
    # Names such as "fast" are settled here, so that the program's children agree on them.
    places = _core.Arena.at(place, True).places()
    settings = {
        "MEMFERRY_PLACE": ",".join(map(str, places)),
        "MEMFERRY_CAPACITY": capacity,
        "MEMFERRY_SPILL_TO": spill_to and ",".join(map(str, _core.Arena.at(spill_to, True).places())),
    }
    environment = {name: value for name, value in (_as_given() | settings).items() if value is not None}
    # LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
    if " " in str(_LIBRARY):
        _put_first(environment, "LD_LIBRARY_PATH", str(_LIBRARY.parent))
    _put_first(environment, "LD_PRELOAD", _LIBRARY.name if " " in str(_LIBRARY) else str(_LIBRARY))
    # This reaches what malloc never sees: static programs, and runtimes that map their own heaps.
    _core.prefer_for_thread(places)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from None


def _as_given() -> dict[str, str]:
    """The environment before Python added to it, as it does with LC_CTYPE in the C locale."""
    entries = (
        entry.partition("=") for entry in os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    )
    return {name: value for name, _, value in entries if name}


def _put_first(environment: dict[str, str], name: str, item: str) -> None:
    environment[name] = ":".join(filter(None, [item, environment.get(name)]))
