"""The other process of a channel or a store, which the soak may kill at any moment."""

import contextlib
import itertools
import sys

import numpy as np

import memferry as mf


def message(seed):
    """Some are larger than the ring."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, int(2 ** rng.uniform(0, 20)), "u1")


def stored_array(name):
    return np.arange(1 + int(name) * 7919 % 200_000) + int(name)


def echo(name):
    with (
        contextlib.suppress(BrokenPipeError),
        mf.Channel(f"{name}-out", "r") as receiver,
        mf.Channel(f"{name}-back", "w", capacity="256KiB") as sender,
    ):
        print("ready", flush=True)
        for received in receiver:
            sender.push(received)


def churn(folder):
    store = mf.PersistentStore(f"pmem:{folder}")
    print("ready", flush=True)
    for name in itertools.cycle("1234"):
        with contextlib.suppress(FileNotFoundError):
            store.remove(name)
        wanted = stored_array(name)
        store.create(name, wanted.shape, wanted.dtype, init=lambda new, old=wanted: mf.copy(new, old))


if __name__ == "__main__":
    {"echo": echo, "store": churn}[sys.argv[1]](sys.argv[2])
