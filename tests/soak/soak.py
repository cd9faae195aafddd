"""Runs all of memferry at once under injected faults, and fails on a wrong byte, a hang, an unclear error,
a leak or a half-written file."""

import argparse
import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faults
import psutil
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
FAILED, TOO_SHORT = 1, 3
TICK = 0.25
HANG_SECONDS = 60
# How far the least holding of a run's last third may lie above that of its middle third.
SLACK = {
    "MiB": 32,
    "KiB from malloc": 8192,
    "mappings": 150,
    "Python blocks": 4000,
    "threads": 4,
    "descriptors": 2,
}
LEAST_ROUNDS_FOR_LEAKS = 150
# With one node, memferry would not call mbind.
CONFINED = {"SOAK_CONFINED": "1", "HWLOC_SYNTHETIC": f"pack:1 {'[numa(memory=4GB)] ' * 2}pu:{os.cpu_count()}"}


class Runner:
    """Starts a process of runner.py, and keeps what it reports."""

    def __init__(self, name, root, options, workloads, settings):
        self.name, self.folder = name, root / name
        self.doing, self.silent_for = "starting", 0
        self.failures, self.holdings = [], []
        self.outcomes, self.strikes = collections.Counter(), collections.Counter()
        self.small_disk = self.folder / "small"
        self.small_disk.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "none", self.small_disk], check=True)
        (self.folder / "odds").write_bytes(bytes(faults.ODDS_SIZE))
        (scratch := self.folder / "scratch").mkdir()
        plan = {
            "folder": str(self.folder),
            "small_disk": str(self.small_disk),
            "seed": [options.seed, *name.encode()],
            "rounds": options.rounds,
            "names": workloads,
            "fault_names": options.faults,
        }
        environment = {
            "LD_PRELOAD": str(root / "saboteur.so"),
            "SOAK_FOLDER": f"{self.folder}/",
            "TMPDIR": str(scratch),
            # Left to itself, glibc keeps up to 64 MiB free atop each thread's heap, which malloc_trim spares.
            "MALLOC_TRIM_THRESHOLD_": str(128 << 10),
            "DASK_TEMPORARY_DIRECTORY": str(root),
            "MEMFERRY_PROFILE": str(root / "profile.json"),
            "MEMFERRY_PMEM_ON_DISK": "1",
        }
        self.log = root / f"{name}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "runner.py", json.dumps(plan)],
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | environment | settings,
            )
        os.set_blocking(self.process.stdout.fileno(), False)
        self._unread, self._log_shown = b"", 0

    def tick(self):
        """Take its reports, and return whether it still runs."""
        status = self.process.poll()
        *lines, self._unread = (self._unread + (self.process.stdout.read() or b"")).split(b"\n")
        self.silent_for = 0 if lines else self.silent_for + TICK
        for report in map(json.loads, lines):
            if "begins" in report:
                self.doing = report["begins"]
                continue
            self.outcomes.update(report["outcomes"].items())
            self.strikes = collections.Counter(report["strikes"])
            self.holdings.append(report["holdings"])
            for failure in report["failures"]:
                self.fail(failure)
        if status:
            self.fail(f"it ended with status {status}")
        elif self.silent_for > HANG_SECONDS:
            self.process.send_signal(signal.SIGUSR2)
            time.sleep(1)
            self.fail(f"it has hung for {HANG_SECONDS} s")
            self.process.kill()
            return False
        return status is None

    def fail(self, why):
        self.failures.append(why)
        log = self.log.read_text(errors="replace")
        print(f"FAILED in {self.name}, {self.doing}\n{log[self._log_shown :][-8000:]}{why}\n", flush=True)
        self._log_shown = len(log)

    def check_for_leaks(self):
        rounds, self.doing = len(self.holdings), "at the end"
        if litter := os.listdir(self.folder / "scratch"):
            self.fail(f"it left temporary files: {litter}")
        if rounds < LEAST_ROUNDS_FOR_LEAKS:
            print(f"{self.name}: {rounds} rounds, too few to tell a leak from pools that fill")
            return
        thirds = self.holdings[rounds // 3 : -(rounds // 3)], self.holdings[-(rounds // 3) :]
        floors = {what: [min(held[what] for held in third) for third in thirds] for what in SLACK}
        print(
            f"{self.name}: {rounds} rounds;",
            ", ".join(f"{a} to {b} {what}" for what, (a, b) in floors.items()),
        )
        for what, (earlier, later) in floors.items():
            if later > earlier + SLACK[what]:
                self.fail(f"a leak: from {earlier} to {later} {what}")


def watch(runners, seconds):
    """Time is counted in ticks, so a machine that was suspended does not look like a hang."""
    running, elapsed = runners, 0
    while running := [runner for runner in running if runner.tick()]:
        time.sleep(TICK)
        elapsed += TICK
        if elapsed >= seconds:
            for runner in running:
                (runner.folder / "stop").touch()


def report(runners, options):
    """Print what happened, and return the exit status."""
    for runner in runners:
        runner.check_for_leaks()
    outcomes = sum((runner.outcomes for runner in runners), collections.Counter())
    strikes = sum((runner.strikes for runner in runners), collections.Counter())
    print(f"\n{'workload':22}{'right':>9}{'gave an error':>15}")
    for name in options.workloads:
        print(f"{name:22}{outcomes[name, True]:9}{outcomes[name, False]:15}")
    print(f"\n{'fault':22}{'strikes':>9}")
    asked = [*options.faults, *faults.STANDING]
    for fault in asked:
        print(f"{fault:22}{strikes[fault]:9}")
    failures = sum(len(runner.failures) for runner in runners)
    idle = [name for name in options.workloads if not outcomes[name, True]]
    idle += [fault for fault in asked if not strikes[fault]]
    idle += [f"leaks in {one.name}" for one in runners if len(one.holdings) < LEAST_ROUNDS_FOR_LEAKS]
    print(f"\nSeed {options.seed}: {failures} failures")
    if idle:
        print(f"The run proves nothing of these, and must be longer: {', '.join(idle)}")
    return FAILED if failures else TOO_SHORT if idle else 0


def soak(root, options):
    compiler = [os.environ.get("CXX") or "c++", "-std=c++20", "-shared", "-fPIC", f"-I{HERE.parent}"]
    libraries = ["-Wl,--no-as-needed", "-luring", "-lnuma"]
    subprocess.run([*compiler, HERE / "saboteur.cpp", *libraries, "-o", root / "saboteur.so"], check=True)
    local = [name for name in options.workloads if name != "cluster_jobs"]
    plans = {
        "plain": (local, {}),
        "confined": (local, CONFINED),
        "cluster": ([name for name in options.workloads if name not in local], {}),
    }
    with contextlib.ExitStack() as mounts:
        runners = [Runner(name, root, options, *plan) for name, plan in plans.items() if plan[0]]
        for runner in runners:
            mounts.callback(subprocess.run, ["umount", "--lazy", runner.small_disk])
        watch(runners, options.seconds)
        return report(runners, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rounds", type=int, default=sys.maxsize, help="the most for each process")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--faults", nargs="*", choices=faults.ARMED, default=faults.ARMED)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        # No packet, mount or process can leave these namespaces.
        isolate = ["unshare", "--map-root-user", "--net", "--mount-proc", "--pid", "--kill-child"]
        os.execvp("unshare", [*isolate, sys.executable, *sys.argv, "--inside"])
    if os.getpid() != 1 or any(state.isup for state in psutil.net_if_stats().values()):
        sys.exit("the soak runs only in namespaces of its own")
    subprocess.run(["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin ip link set lo up"], check=True)
    # In the build tree, since /tmp may be tmpfs, where nothing is ever cold.
    with tempfile.TemporaryDirectory(prefix="soak-", dir=HERE.parent.parent / "build") as root:
        sys.exit(soak(Path(root), options))


if __name__ == "__main__":
    main()
