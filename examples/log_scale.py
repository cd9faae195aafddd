"""Writes the logarithms of a file of doubles to another, on all cores, and prints the graph that did it."""

import sys
from pathlib import Path

import numpy as np

import memferry as mf

numbers = np.memmap(sys.argv[1], "f8", mode="r")
with Path(sys.argv[2]).open("wb") as out:
    g = mf.Graph()
    g += mf.stream(numbers) >> (mf.kernel(np.log) * mf.machine().threads).ordered() >> out.write
    g.run()
print(g.dot())
