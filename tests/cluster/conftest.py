"""Runs the tests of this folder in a network namespace with no route out, and shares one cluster among them.

A process with threads cannot enter a user namespace. So a second pytest runs them there, and the first relays
its reports. Where loopback is the only interface already, they run as they are.
"""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import place_or_skip

import memferry as mf

HERE = Path(__file__).parent
ISOLATED = {name for name, state in psutil.net_if_stats().items() if state.isup} == {"lo"}
REPORTS = "MEMFERRY_TEST_REPORTS"
# Tests start pytest too, which must not write there.
reports_end = os.environ.pop(REPORTS, None)


def isolating_prefix():
    for flags in ("-n", "-rn"):
        prefix = [
            "unshare",
            flags,
            "sh",
            "-c",
            'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"',
            "sh",
        ]
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    return None


class Relay:
    def __init__(self, prefix, items):
        self.config = config = items[0].config
        read_end, write_end = os.pipe()
        options = ["-q", "-p", "no:cacheprovider", f"--tb={config.option.tbstyle}"]
        options += [] if config.option.timeout is None else [f"--timeout={config.option.timeout}"]
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "pytest", *options, *(item.nodeid for item in items)],
            cwd=config.rootpath,
            env={**os.environ, REPORTS: str(write_end)},
            pass_fds=[write_end],
            stdout=subprocess.DEVNULL,
        )
        os.close(write_end)
        self.lines = os.fdopen(read_end)
        self.reports = {}
        config.add_cleanup(self.close)

    def reports_of(self, item):
        mine = self.reports.setdefault(item.nodeid, [])
        while not (mine and mine[-1].when == "teardown"):
            if not (line := self.lines.readline()):
                ended = f"the pytest in the namespace ended early, with status {self.process.wait()}"
                return [pytest.TestReport(item.nodeid, item.location, {}, "failed", ended, "call")]
            report = self.config.hook.pytest_report_from_serializable(
                config=self.config, data=json.loads(line)
            )
            if isinstance(report.longrepr, list):  # A skip's place and reason.
                report.longrepr = tuple(report.longrepr)
            self.reports.setdefault(report.nodeid, []).append(report)
        return mine

    def close(self):
        self.lines.close()
        self.process.wait()


RELAY = pytest.StashKey()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if ISOLATED or HERE not in item.path.parents:
        return None
    if RELAY not in item.config.stash:
        prefix = None if reports_end else isolating_prefix()
        ours = [one for one in item.session.items if HERE in one.path.parents]
        item.config.stash[RELAY] = prefix and Relay(prefix, ours)
    if item.config.stash[RELAY] is None:
        item.add_marker(
            pytest.mark.skip(reason="needs a network namespace: `unshare -rn` and `ip` must work")
        )
        return None
    # The second pytest has the time limit. Here it would end the whole run.
    item.config.hook.pytest_timeout_cancel_timer(item=item)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.config.stash[RELAY].reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if reports_end:
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        os.write(int(reports_end), json.dumps(data).encode() + b"\n")
    return report


@pytest.fixture(scope="session")
def cluster():
    """Two workers of one thread each. A test that ends one waits until it is back."""
    assert ISOLATED
    with mf.cluster.connect(workers=2, threads_per_worker=1) as connected:
        yield connected


@pytest.fixture
def mixed(cluster):
    """The same workers, one of which passes for a GPU. So its arrays are uploaded, and not used in place."""
    place_or_skip("cl")
    with mf.cluster.connect(cluster.client) as connected:
        connected.devices()
        known = connected._dispatcher.members.devices
        for worker, kind in zip(sorted(known), ("cpu", "gpu"), strict=True):
            known[worker] = [dataclasses.replace(device, kind=kind) for device in known[worker]]
        yield connected
