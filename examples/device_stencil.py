"""Smooths a .npy file of any size in place on a device. Each tile crosses the link once in each direction.

Usage: python device_stencil.py FILE.npy ITERATIONS gpu|cl      (gpu needs CuPy, and cl pyopencl)
"""

import sys

import memferry as mf

path, iterations, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]

if device.startswith("cl"):
    take = mf.DeviceArray.to_pyopencl
else:
    from cupy import from_dlpack as take

# Each iteration spoils one more row at each end of a tile, so the halo is as deep as they are many.
for tile in mf.stream(path, halo=iterations, write_back=True, to=device, budget="16MiB"):
    rows = take(tile)
    for _ in range(iterations if len(rows) > 2 else 0):
        rows[1:-1] = (rows[:-2] + rows[1:-1] + rows[2:]) / 3
    # The write-back waits for the kernels, which are only queued so far.
