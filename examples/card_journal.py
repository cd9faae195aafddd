"""Adds an entry to a journal on the offload card at each run.

python examples/card_journal.py card:0                # or, with no card, card:sim:journal.card
"""

import sys
import time

import numpy as np

import memferry as mf

store = mf.PersistentStore(sys.argv[1])
journal = store.open("journal") if "journal" in store.list() else store.create("journal", 10_000, "i8")

# Item 0 counts the entries. It changes only once the entry is durable, so a crash cannot leave half of one.
count = int(journal[:1].to_numpy()[0]) + 1
entry = mf.copy(journal[count : count + 1], np.array([time.time_ns()]))
mf.copy(journal[:1], np.array([count]), after=entry).wait()
print(f"entry {count} is durable")
