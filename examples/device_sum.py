"""Sums a .npy file of any size on a device. The next tiles cross the link while a kernel runs on this one.

Usage: python device_sum.py FILE.npy gpu|cl      (gpu needs CuPy, and cl pyopencl)
"""

import sys

import memferry as mf

path, device = sys.argv[1:]

if device.startswith("cl"):
    import pyopencl.array as xp

    take = mf.DeviceArray.to_pyopencl
else:
    import cupy as xp

    take = xp.from_dlpack

# Each sum stays on the device, so the loop never waits for a kernel.
sums = [xp.sum(take(tile)) for tile in mf.stream(path, to=device, budget="64MiB")]
print(sum(one.get() for one in sums))
