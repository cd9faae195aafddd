"""Fits a linear model on a device to samples in a file of any size, in a new random order for each epoch.

Usage: python device_training.py SAMPLES.npy TARGETS.npy EPOCHS gpu|cl    (gpu needs PyTorch, and cl pyopencl)
Both files hold float32: a row of features, or a target, for each sample. It prints the weights.
"""

import sys
from collections.abc import Iterator

import numpy as np

import memferry as mf

BATCH, RATE = 256, 0.1

samples, targets, epochs, device = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
count, features = np.load(samples, mmap_mode="r").shape


def batches() -> Iterator[tuple[mf.DeviceArray, mf.DeviceArray]]:
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(count)
        yield from mf.stream(samples, targets, order=order, tile=BATCH, to=device)


def train_with_pytorch() -> list[float]:
    import torch

    weights = torch.zeros(features, device=device.replace("gpu", "cuda"), requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=RATE)
    for batch in batches():
        x, y = map(torch.from_dlpack, batch)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(x @ weights, y).backward()
        optimizer.step()
    return weights.tolist()


KERNELS = """
kernel void predict(global float *error, global const float *x, global const float *y,
                    global const float *weights, uint features) {
  const size_t row = get_global_id(0);
  float sum = -y[row];
  for (uint i = 0; i < features; ++i) sum += x[row * features + i] * weights[i];
  error[row] = sum;
}

kernel void descend(global float *weights, global const float *x, global const float *error, uint rows,
                    float rate) {
  const size_t i = get_global_id(0);
  float sum = 0;
  for (uint row = 0; row < rows; ++row) sum += x[row * get_global_size(0) + i] * error[row];
  weights[i] -= rate * 2 * sum / rows;
}
"""


def train_with_pyopencl() -> list[float]:
    import pyopencl as cl
    import pyopencl.array

    queue = cl.CommandQueue(mf.opencl_context(device))
    program = cl.Program(queue.context, KERNELS).build()
    predict, descend = program.predict, program.descend
    weights, error = cl.array.zeros(queue, features, np.float32), cl.array.empty(queue, BATCH, np.float32)
    for batch in batches():
        x, y = (tile.to_pyopencl(queue) for tile in batch)
        predict(queue, y.shape, None, error.data, x.data, y.data, weights.data, np.uint32(features))
        descend(
            queue, weights.shape, None, weights.data, x.data, error.data, np.uint32(len(y)), np.float32(RATE)
        )
    return weights.get().tolist()


print(*(train_with_pyopencl() if device.startswith("cl") else train_with_pytorch()))
