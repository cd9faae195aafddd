"""Connecting, the commands, and safety: where sockets listen, TLS, and versions."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from clusters import eventually
from distributed import Security, Worker

import memferry as mf
from memferry.cli.main import main
from memferry.cluster import Job, devices


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["memferry", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        return ended.value.code or 0, printed.out or printed.err

    return run


@pytest.fixture
def silent_address():
    """A port of our own that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


def listening_hosts():
    """Those of every socket in this namespace."""
    return [
        one.laddr.ip
        for one in psutil.net_connections("inet")
        if one.status in ("LISTEN", "NONE") and one.laddr
    ]


def certificate(folder, name):
    """It is its own authority."""
    cert, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={name}"]
    subprocess.run(["openssl", *request, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def test_the_tests_have_no_route_out(cluster):
    routes = cluster.client.run(lambda: Path("/proc/net/route").read_text().splitlines()[1:])
    assert list(routes.values()) == [[], []]


def test_local_workers_listen_on_loopback_alone(cluster):
    hosts = listening_hosts()
    # The scheduler and its dashboard; for each worker, itself, its dashboard and its nanny.
    assert len(hosts) >= 8
    assert set(hosts) == {"127.0.0.1"}


def test_another_host_opens_no_dashboard_there():
    with mf.cluster.connect(
        workers=1, host="127.0.0.2", dashboard_address=None, processes=False
    ) as elsewhere:
        assert elsewhere.run(Job(len, np.arange(3), parts=1)) == [3]
        assert listening_hosts().count("127.0.0.2") == 2  # The scheduler and the worker.
        assert set(listening_hosts()) == {"127.0.0.1", "127.0.0.2"}


def test_probe_lists_every_device(cluster, command):
    status, printed = command("probe", "--cluster", cluster.address, "--json")
    assert (status, [mf.cluster.Device(**one) for one in json.loads(printed)]) == (0, cluster.devices())
    status, printed = command("probe", "--cluster", cluster.address)
    assert printed.count("ready") == sum(not device.why_unavailable for device in cluster.devices()) >= 2


def test_a_worker_joins_a_waiting_job_over_tls_and_the_scheduler_goes(folder, command):
    cert, key = certificate(folder, "ours")
    options = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    security = Security(
        tls_ca_file=cert,
        tls_client_cert=cert,
        tls_client_key=key,
        tls_scheduler_cert=cert,
        tls_scheduler_key=key,
    )
    with mf.cluster.connect(workers=0, security=security) as cluster, contextlib.ExitStack() as stack:
        assert cluster.address.startswith("tls://127.0.0.1:")
        hasty = stack.enter_context(mf.cluster.connect(cluster.client, patience=0.1))
        with pytest.raises(TimeoutError, match="waited 0.1 s for a worker"):
            hasty.run(Job(len, np.arange(3)))

        run = cluster.submit(Job(np.negative, np.arange(100_000), parts=2))
        program = [sys.executable, "-m", "memferry", "worker", cluster.address, "--threads", "1", *options]
        worker = stack.enter_context(subprocess.Popen(program, stderr=subprocess.PIPE, text=True))
        stack.callback(worker.kill)
        assert "at tls://127.0.0.1:" in worker.stderr.readline(), worker.stderr.read()
        assert run.result(60).tolist() == list(range(0, -100_000, -1))
        assert set(listening_hosts()) == {"127.0.0.1"}
        (described,) = cluster.client.scheduler_info(1)["workers"].values()
        assert described["resources"] == devices.resources()

        assert command("probe", "--cluster", cluster.address, *options)[0] == 0
        stranger, its_key = certificate(folder, "stranger")
        unknown = ["--tls-ca-file", cert, "--tls-cert", stranger, "--tls-key", its_key]
        status, printed = command("probe", "--cluster", cluster.address, *unknown, "--timeout", 0.2)
        assert (status, "same TLS settings" in printed) == (1, True)
        assert_refuses_without_certificate(run.parts[0].device.worker, cert)

        endless = cluster.submit(Job(time.sleep, 0.01, parts=10_000))
        eventually(lambda: endless.parts)
        cluster.client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.loop.add_callback(dask_scheduler.close)
        )
        with pytest.raises(ConnectionError, match="scheduler"):
            endless.result(60)
        assert worker.wait(60) == 0
    with pytest.raises(ValueError, match="closed"):
        cluster.run(Job(len, np.arange(3)))


def test_a_worker_says_one_line_when_its_scheduler_is_killed():
    with mf.cluster.connect(workers=0) as cluster:
        scheduler = psutil.Process(cluster.client.run_on_scheduler(os.getpid))
        program = [sys.executable, "-m", "memferry", "worker", cluster.address, "--threads", "1"]
        with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as worker:
            try:
                assert "Working for" in worker.stderr.readline()
                scheduler.send_signal(signal.SIGSTOP)
                time.sleep(1)  # So that a heartbeat is under way.
                scheduler.kill()
                assert worker.stderr.read() == f"No longer working for {cluster.address}\n"
                assert worker.wait() == 0
            finally:
                worker.kill()


def assert_refuses_without_certificate(address, authority):
    context = ssl.create_default_context(cafile=authority)
    context.check_hostname = False
    plain = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=30)
    with context.wrap_socket(plain) as secured, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED|EOF"):
        secured.recv(1)


def test_a_scheduler_that_never_answers(silent_address, command):
    with pytest.raises(ConnectionError, match=f"no scheduler answered at {silent_address} within 0.2 s"):
        mf.cluster.connect(silent_address, timeout=0.2)
    status, printed = command("worker", silent_address, "--timeout", 0.2)
    assert (status, printed.count("\n"), "no scheduler answered" in printed) == (1, 1, True)


def test_a_worker_on_loopback_refuses_a_scheduler_elsewhere(command):
    address = ["192.0.2.1/32", "dev", "lo"]
    ip = ["env", "PATH=/usr/sbin:/sbin:/usr/bin:/bin", "ip", "address"]
    if subprocess.run([*ip, "add", *address], capture_output=True, check=False).returncode:
        pytest.skip("needs to give its own namespace a second address")
    try:
        status, printed = command("worker", "192.0.2.1:8786")
    finally:
        subprocess.run([*ip, "del", *address], check=True)
    assert (status, "give --host" in printed) == (1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "tcp://127.0.0.1"}, "no address such as"),
        ({"address": "ftp://127.0.0.1:1"}, "no address such as"),
        ({"address": "tls://127.0.0.1:1"}, "needs TLS settings"),
        ({"address": "tcp://127.0.0.1:1", "security": Security(require_encryption=True)}, "not encrypted"),
        ({"order": "lifo"}, "round-robin"),
        ({"codec": "zip"}, "zip"),
        ({"workers": -1}, "at least 0"),
    ],
)
def test_bad_connections(options, message):
    with pytest.raises(ValueError, match=message):
        mf.cluster.connect(**options)


def test_a_worker_or_a_scheduler_without_memferry_is_named(cluster, command):
    def hide(hidden):
        name = "memferry.cluster.devices"
        sys.modules[name] = None if hidden else sys.modules["memferry.cluster"].devices

    client, odd = cluster.client, min(cluster.client.nthreads())
    try:
        client.run(hide, True, workers=[odd])
        with pytest.raises(ValueError, match=f"worker {odd} .* install memferry"):
            mf.cluster.connect(client)
        assert command("probe", "--cluster", cluster.address, "--json")[1].count("cannot run memferry") == 1
        client.run_on_scheduler(hide, True)
        with pytest.raises(ValueError, match="the scheduler .* install memferry"):
            mf.cluster.connect(client)
    finally:
        client.run(hide, False)
        client.run_on_scheduler(hide, False)


def test_a_worker_of_dasks_own_has_its_devices_each_time_that_it_starts(cluster):
    async def start():
        async with Worker(cluster.address, host="127.0.0.1", dashboard_address="127.0.0.1:0") as worker:
            return worker.state.total_resources

    assert asyncio.run(start()) == devices.resources()
    eventually(lambda: len(cluster.client.nthreads()) == 2)


def test_a_worker_of_another_version_is_refused_or_passed_over(cluster):
    def claim(version):
        mf.__version__ = version

    odd, other = sorted(cluster.client.nthreads())
    cluster.client.run(claim, "0.0.1", workers=[odd])
    try:
        with pytest.raises(ValueError, match=f"{odd} .* memferry 0.0.1 there and {mf.__version__} here"):
            mf.cluster.connect(cluster.client)
        with mf.cluster.Cluster(cluster.client) as joined_later:
            run = joined_later.submit(Job(np.negative, np.arange(4)))
            run.result()
            assert {done.device.worker for done in run.parts} == {other}
    finally:
        cluster.client.run(claim, mf.__version__)
