"""Looking at the files that a job names. The client may not see them, so a worker does."""

import asyncio
import os
from typing import Any

import numpy as np

from memferry.base import StrPath
from memferry.codec.frames import Frame, is_frame_file
from memferry.memory import Array
from memferry.npy import map_npy


def open_array(path: StrPath) -> Array | Frame:
    path = os.path.expanduser(path)
    return Frame(path) if is_frame_file(path) else map_npy(path, write=False)


async def layout_of(path: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    array = await asyncio.to_thread(open_array, path)
    return array.shape, array.dtype


async def sizes_of(sources: tuple[str, ...]) -> list[tuple[str, int]]:
    """Return each file of these paths, globs and folders, with its size."""

    def look() -> list[tuple[str, int]]:
        from memferry.query.sources import find_files  # It brings pyarrow.

        return [(path, os.path.getsize(path)) for path in find_files(sources)]

    return await asyncio.to_thread(look)
