"""`memferry pack` and `memferry unpack`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO, cast

from memferry import _core
from memferry.cli import ends
from memferry.cli.ends import STANDARD
from memferry.codec import files
from memferry.codec.frames import new_writer

SUFFIX = ".mfz"


@dataclasses.dataclass(frozen=True)
class Manner:
    threads: int | None
    force: bool
    quiet: bool


def check_options(codec_name: str, chunk_size: str) -> None:
    new_writer(codec_name, 0, 0, chunk_size, 1)


def pack(
    source: str, target: str | None, codec_name: str, shuffle: int, chunk_size: str, how: Manner
) -> None:
    if target is None:
        if source.endswith(SUFFIX) and not how.force:
            raise ValueError(
                f"{source} already ends in {SUFFIX}; name OUT, or give --force, to pack it again"
            )
        target = STANDARD if source == STANDARD else source + SUFFIX
    if target == STANDARD and os.isatty(1) and not how.force:
        raise ValueError("a frame is not written to a terminal; name OUT, or give --force")
    with (
        _transfer(source, target, how) as (reader, writer),
        files.Writer(cast(BinaryIO, writer), codec_name, shuffle, chunk_size, how.threads) as frame,
    ):
        block = memoryview(bytearray(_block_size(how)))
        while size := reader.readinto(block):
            frame.write(block[:size])


def unpack(source: str, target: str | None, how: Manner) -> None:
    if target is None:
        if source != STANDARD and os.path.splitext(source)[1] != SUFFIX:
            raise ValueError(f"{source} does not end in {SUFFIX}; name OUT too")
        target = source.removesuffix(SUFFIX)
    if source == STANDARD and os.isatty(0) and not how.force:
        raise ValueError("a frame is not read from a terminal; name IN, or give --force")
    with (
        _transfer(source, target, how) as (reader, writer),
        files.PipeReader(cast(BinaryIO, reader), how.threads) as frame,
    ):
        block = memoryview(bytearray(_block_size(how)))
        while size := frame.readinto(block):
            writer.write(block[:size])


def _block_size(how: Manner) -> int:
    return files.BLOCK * min(how.threads or _core.machine().threads, 4)


@contextlib.contextmanager
def _transfer(source: str, target: str, how: Manner) -> Iterator[tuple[ends.Input, ends.Output]]:
    shown = not how.quiet and os.isatty(2) and not (target == STANDARD and os.isatty(1))
    with (
        ends.unwinding_on_signals(),
        ends.reading(source) as reader,
        ends.writing(target, reader, how.force) as writer,
        _progress(reader) if shown else contextlib.nullcontext(),
    ):
        yield reader, writer
    if shown:
        sizes = f"{_core.format_size(reader.size)} to {_core.format_size(writer.size)}"
        share = f" ({writer.size / reader.size:.1%})" if 0 < writer.size < reader.size else ""
        print(f"{reader.name}: {sizes}{share}", file=sys.stderr)


@contextlib.contextmanager
def _progress(reader: ends.Input) -> Iterator[None]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    from memferry.cli.display import progress

    with progress(DownloadColumn(binary_units=True), TransferSpeedColumn()) as bar:
        task = bar.add_task(reader.name, total=reader.status.st_size or None)
        reader.on_read = lambda size: bar.advance(task, size)
        yield
