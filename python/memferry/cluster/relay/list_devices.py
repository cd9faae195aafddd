"""A script that prints the name of each device of the OpenCL loader it is given, in pocld's order.

It is a process of its own so that no driver is loaded into the relay, and it imports nothing of memferry.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator

_TYPE_ALL, _DEVICE_NAME = 0xFFFFFFFF, 0x102B
_MOST = 256


def _handles(query: Callable[..., int], *arguments: object) -> list[ctypes.c_void_p]:
    found, count = (ctypes.c_void_p * _MOST)(), ctypes.c_uint()
    failed = query(*arguments, _MOST, found, ctypes.byref(count))
    return [] if failed else [ctypes.c_void_p(one) for one in found[: count.value]]


def _names(loader: ctypes.CDLL) -> Iterator[str]:
    for platform in _handles(loader.clGetPlatformIDs):
        for device in _handles(loader.clGetDeviceIDs, platform, ctypes.c_uint64(_TYPE_ALL)):
            name = ctypes.create_string_buffer(1024)
            loader.clGetDeviceInfo(device, _DEVICE_NAME, ctypes.c_size_t(len(name)), name, None)
            yield name.value.decode(errors="replace")


if __name__ == "__main__":
    for line in _names(ctypes.CDLL(sys.argv[1])):
        print(line)
