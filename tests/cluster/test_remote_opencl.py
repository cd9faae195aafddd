"""`memferry serve-opencl` and `memferry run-opencl`, with a stand-in for pocld and with the real one."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from memferry.cluster.relay.pocl import Installation

pytest_plugins = ["pocl_remote"]

MEMFERRY = [sys.executable, "-m", "memferry"]

IDLE_POCLD = f"""#!{sys.executable} -S
import signal, socket, sys
ports = [socket.create_server((sys.argv[2], int(sys.argv[4]) + offset)) for offset in (0, 1)]
signal.pause()
"""

PROGRAM = """
import socket, sys
import psutil
import numpy as np
import pyopencl as cl

(device,) = (one for platform in cl.get_platforms() for one in platform.get_devices())
assert "remote" in device.version.lower(), device.version
queue = cl.CommandQueue(context := cl.Context([device]))
x = np.arange(1 << 20, dtype=np.int32) % 1000
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
program = cl.Program(context, "kernel void triple(global int *x) { x[get_global_id(0)] *= 3; }").build()
program.triple(queue, x.shape, None, buffer)
cl.enqueue_copy(queue, y := np.empty_like(x), buffer)
print((y == 3 * x).all(), "memferry" in sys.modules, sys.stdin.read())
for connection in psutil.Process().net_connections():
    with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as one:
        print("timeout", one.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT))
"""


@pytest.fixture
def stand_in(folder):
    for name, text in {"bin/pocld": IDLE_POCLD, "lib/libpocl.so.2": ""}.items():
        (folder / name).parent.mkdir()
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@contextlib.contextmanager
def started(*arguments, stdin=subprocess.DEVNULL):
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*MEMFERRY, *arguments], text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(prefix):
    with started("serve-opencl", "--port", "0", "--pocl", prefix) as server:
        assert server.stderr.readline().startswith("device 0: ")
        line = next(line for line in server.stderr if not line.startswith("device"))
        assert line.startswith("Running OpenCL code for whoever reaches 127.0.0.1:"), line
        yield server, ["run-opencl", "--server", line.split()[-1], "--pocl", prefix]


@contextlib.contextmanager
def sleeping(client, script="echo; exec sleep 999"):
    with started(*client, "sh", "-c", script) as process:
        assert process.stdout.readline()
        yield process


def end_of(process):
    """Return its status and its errors. Its pipes close only once all that it started has ended too."""
    _, errors = process.communicate(timeout=20)
    return process.returncode, errors


def test_ctrl_c_leaves_no_process(stand_in):
    with serving(stand_in) as (server, client):
        with sleeping(client) as program:
            program.send_signal(signal.SIGINT)
            assert end_of(program) == (130, "")
        server.send_signal(signal.SIGINT)
        assert end_of(server)[0] == 130


def test_a_dead_pocld_ends_the_server_and_the_programs_family(stand_in):
    with serving(stand_in) as (server, client), sleeping(client, "sleep 999 & echo; wait") as program:
        psutil.Process(server.pid).children()[0].kill()
        assert end_of(server) == (1, "memferry: pocld ended with status 137\n")
        assert end_of(program) == (1, f"memferry: lost the server {client[2]}: pocld ended with status 137\n")


def test_a_frozen_server_is_noticed_and_a_killed_one_takes_pocld_along(stand_in):
    with serving(stand_in) as (server, client), sleeping([*client, "--timeout", "1.5"]) as program:
        server.send_signal(signal.SIGSTOP)
        assert end_of(program) == (1, f"memferry: lost the server {client[2]}: it was silent for 1.5 s\n")
        server.kill()
        end_of(server)


def test_a_pocld_that_is_missing_or_does_not_start(stand_in):
    with pytest.raises(FileNotFoundError, match="no pocld in .*conda-forge pocl-remote"):
        Installation.find(stand_in / "elsewhere")
    (stand_in / "bin/pocld").write_text("#!/bin/sh\nexit 3")
    with pytest.raises(OSError, match="status 3 as it started"), Installation.find(stand_in).daemon():
        pass


def test_a_server_without_devices(stand_in, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(stand_in))
    with pytest.raises(OSError, match="has no OpenCL device"):
        Installation.find(stand_in).devices()


def test_a_plain_pyopencl_program_runs_on_the_servers_device_and_keeps_its_input(pocl, folder):
    (folder / "input").write_text("all of it")
    with serving(pocl) as (server, client), (folder / "input").open() as file:
        (pocld,) = psutil.Process(server.pid).children()
        with started(*client, "--codec", "lz4", "--", sys.executable, "-c", PROGRAM, stdin=file) as program:
            assert program.communicate(timeout=120) == ("True False all of it\n" + "timeout 0\n" * 2, "")
            assert program.returncode == 0
        ports = [one.laddr for one in pocld.net_connections() if one.status == psutil.CONN_LISTEN]
        assert [port.ip for port in ports] == ["127.0.0.1"] * 2
        assert any(one.path.endswith("libpocl_fixes.so") for one in pocld.memory_maps())
        server.terminate()
        assert end_of(server)[0] == 143


def test_the_bench(pocl):
    options = ["--only", "^OpenCL write of decimals, 100 M", "--scale", "0.2", "--rounds", "1", "--json"]
    done = subprocess.run(
        [*MEMFERRY, "bench", "cluster", *options],
        env={**os.environ, "MEMFERRY_POCL": str(pocl)},
        capture_output=True,
        text=True,
        check=False,
    )
    if "cannot make shaped" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    rates = {row["who"]: row["value"] for row in json.loads(done.stdout)}
    assert rates.keys() == {"memferry", "PoCL-Remote"}
    assert 0 < rates["PoCL-Remote"] < 14  # The link holds it back.
