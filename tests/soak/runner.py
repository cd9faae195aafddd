"""One long-lived process of the soak. In each round, a few workloads run at once under a few faults.

It prints a line of JSON as each round begins and ends, and goes on until the file `stop` appears or it
has done its rounds.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import psutil
import pyarrow as pa
from faults import KILLS, Faults
from workloads import WORKLOADS, Inputs

AT_ONCE = 3


class Trial:
    """One workload in one round, with folders of its own on the disk and on the small one."""

    def __init__(self, name, faults, inputs, homes, seed):
        self.name, self.faults, self.error = name, faults, None
        self.folder, self.small_disk = (home / f"{name}-{seed}" for home in homes)
        self.folder.mkdir()
        self.small_disk.mkdir()
        self._steps = WORKLOADS[name](self, inputs, random.Random(seed))
        self._act = next(self._steps)

    def act(self):
        try:
            if threading.current_thread() is threading.main_thread():
                self.faults.interruptibly(self._act)
            else:
                self._act()
        except BaseException as error:
            self.error = error

    def act_in_child(self):
        if (child := os.fork()) == 0:
            self.act()
            if wrong := self.error and not self.faults.excuses(self.error):
                traceback.print_exception(self.error)
            os._exit(bool(wrong))
        self.faults.count("fork")
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            self.error = AssertionError(f"a forked child ended with status {status}")

    def finish(self):
        try:
            if self.error and not self.faults.excuses(self.error):
                raise AssertionError(f"{self.name}: no fault accounts for this error") from self.error
            with contextlib.suppress(StopIteration):
                self._steps.send(self.error)
        finally:
            self._steps.close()
            shutil.rmtree(self.folder)
            shutil.rmtree(self.small_disk)


def run_together(trials, faults, rng):
    """The first trial has the main thread, where Ctrl-C arrives."""
    go = threading.Event()
    threads = [threading.Thread(target=lambda trial=trial: go.wait() and trial.act()) for trial in trials[1:]]
    for thread in threads:
        thread.start()
    with faults.armed(rng):
        go.set()
        if "fork" in faults.chosen and WORKLOADS[trials[0].name].forks:
            time.sleep(rng.uniform(0, 0.02))
            trials[0].act_in_child()
        else:
            trials[0].act()
        for thread in threads:
            thread.join()


class MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def holdings(inputs):
    """Return what a leak would raise."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = MallocInfo
    heap = libc.mallinfo2()
    process = psutil.Process()
    memory = process.memory_info()
    # Dask keeps as many idle connections to a worker as were ever in use at once.
    pools = list(inputs.cluster.client.rpc.available.values()) if inputs.cluster else []
    pooled = sum(not comm.closed() for pool in pools for comm in list(pool))
    return {
        "MiB": (memory.rss - memory.shared) >> 20,
        "KiB from malloc": (heap.uordblks + heap.hblkhd) >> 10,
        "mappings": Path("/proc/self/maps").read_bytes().count(b"\n"),
        "Python blocks": sys.getallocatedblocks(),
        "threads": process.num_threads(),
        "descriptors": process.num_fds() - pooled,
    }


def draw(rng, names, fault_names):
    """Return a round's faults and workloads. One with no fault shows that the others left nothing broken."""
    killers = {WORKLOADS[name].kills: name for name in names}
    possible = [fault for fault in fault_names if fault not in KILLS or fault in killers]
    while True:
        chosen = rng.sample(possible, min(rng.choice([0, 1, 1, 2, 2, 3]), len(possible)))
        able = [name for name in names if not WORKLOADS[name].spared.intersection(chosen)]
        needed = [name for name in able if WORKLOADS[name].kills in chosen]
        others = [name for name in able if name not in needed and rng.random() < WORKLOADS[name].share]
        if picked := needed + rng.sample(others, min(AT_ONCE - len(needed), len(others))):
            return chosen, rng.sample(picked, len(picked))


def main(folder, small_disk, seed, rounds, names, fault_names):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    failures = []
    sys.unraisablehook = threading.excepthook = lambda lost: note(lost.exc_value)

    def note(error):
        # Python drops a Ctrl-C that arrives in a finalizer, whoever wrote that.
        if not isinstance(error, KeyboardInterrupt):
            failures.append("".join(traceback.format_exception(error)))

    folder, small_disk = Path(folder), Path(small_disk)
    faults, inputs = Faults(folder, small_disk), Inputs(folder, seed)
    gc.freeze()  # Or each round would spend longer on the modules' objects than on its work.
    for number in range(rounds):
        if (folder / "stop").exists():
            break
        rng = random.Random(f"{seed} {number}")
        chosen, picked = draw(rng, names, fault_names)
        faults.choose(chosen)
        print(json.dumps({"begins": f"round {number}: {picked} under {faults.chosen}"}), flush=True)
        trials = [Trial(name, faults, inputs, (folder, small_disk), rng.getrandbits(48)) for name in picked]
        run_together(trials, faults, rng)
        outcomes = {trial.name: trial.error is None for trial in trials}
        while trials:
            try:
                trials.pop().finish()
            except Exception as error:
                note(error)
        ended = {"outcomes": outcomes, "holdings": holdings(inputs), "strikes": faults.strikes()}
        print(json.dumps({**ended, "failures": failures}), flush=True)
        failures.clear()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
