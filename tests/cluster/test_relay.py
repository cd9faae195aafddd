"""The two relays, with an echo server in place of pocld."""

import contextlib
import queue
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from memferry.cluster.relay import far, near
from memferry.cluster.relay.sockets import LOOPBACK, Switchboard, hang_up, port_of, ports_in_a_row

DECIMALS = np.random.default_rng(1).integers(0, 1000, 1 << 19).tobytes()
NOISE = random.Random(1).randbytes(1 << 20)


def echo(connection):
    with contextlib.suppress(OSError):
        while data := connection.recv(1 << 20):
            connection.sendall(data)


class Cable:
    """Lies between the relays. It counts each direction, and can slow it or flip the bit at `damage`."""

    def __init__(self, board, port):
        self.board, self.port = board, port
        self.counts, self.damage, self.rate, self.ends = {"up": 0, "down": 0}, {}, None, []

    def join(self, client):
        with self.board.adopt(socket.create_connection((LOOPBACK, self.port))) as server:
            self.ends += [client, server]
            (down := threading.Thread(target=self.carry, args=(server, client, "down"))).start()
            self.carry(client, server, "up")
            down.join()

    def carry(self, source, target, way):
        done = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if done <= (at := self.damage.get(way, -1)) < done + len(data):
                    data[at - done] ^= 4
                done += len(data)
                self.counts[way] += len(data)
                time.sleep(len(data) / self.rate if self.rate else 0)
                target.sendall(data)
        hang_up(target)


class Relays:
    def __init__(self, owned, codec="auto", pocld=(echo, echo), versions="1", devices=(0,)):
        self.owned, self.failures, self.log = owned, queue.SimpleQueue(), queue.SimpleQueue()
        *ports, between = owned.enter_context(ports_in_a_row(3))
        board = owned.enter_context(contextlib.closing(Switchboard()))
        listener = owned.enter_context(far.listen(LOOPBACK, 0))
        self.port = owned.enter_context(
            far.serving(listener, port_of(ports[0]), "1", ["a", "b"], self.log.put)
        )
        self.cable = Cable(board, self.port)
        for one, handle in zip([*ports, between], [*pocld, self.cable.join], strict=True):
            if handle:
                one.listen()
                board.answer(one, handle)
        server = LOOPBACK, port_of(between)
        self.near = owned.enter_context(
            near.relaying(server, versions, devices, codec, 10, self.failures.put)
        )

    def connect(self, offset=0):
        return self.owned.enter_context(socket.create_connection((LOOPBACK, self.near + offset), 10))

    def failure(self):
        return str(self.failures.get(timeout=10))


@pytest.fixture
def relays():
    before = set(threading.enumerate())
    with contextlib.ExitStack() as owned:
        yield lambda **options: Relays(owned, **options)
    assert not [one for one in set(threading.enumerate()) - before if one.name in ("mf-relay", "mf-accept")]


def echoed(connection, *writes):
    with ThreadPoolExecutor(1) as pool, connection.makefile("rb") as file:
        pool.submit(lambda: [connection.sendall(one) for one in writes])
        return file.read(sum(map(len, writes)))


@pytest.mark.parametrize("codec", ["auto", "raw", "842", "lz4", "zstd"])
def test_any_mix_of_writes_comes_back_in_order(relays, codec):
    pair, dice = relays(codec=codec), random.Random(codec)
    sizes = [1, 16383, 16384, 16385, 3 << 20, *(int(2 ** dice.uniform(0, 17)) for _ in range(100))]
    dice.shuffle(sizes)
    writes = [dice.choice([DECIMALS, NOISE])[dice.randrange(9) :][:size] for size in sizes]
    assert echoed(pair.connect(), *writes) == b"".join(writes)
    assert pair.failures.empty()


def test_each_port_leads_to_its_own(relays):
    pair = relays(pocld=[lambda one, name=name: (one.sendall(name), one.recv(1)) for name in (b"a", b"b")])
    assert [pair.connect(offset).recv(1) for offset in (1, 0, 1)] == [b"b", b"a", b"b"]


def test_a_short_write_waits_for_nothing_not_even_a_blocked_neighbour(relays):
    release = threading.Event()
    pair = relays(pocld=(echo, lambda _: release.wait()), codec="lz4")
    blocked, taken = pair.connect(1), 0
    blocked.settimeout(0.3)
    with contextlib.suppress(TimeoutError):
        while taken < 256 << 20:
            taken += blocked.send(DECIMALS)
    try:
        assert taken < 64 << 20  # Most of it is in the kernel's buffers.
        connection = pair.connect(0)
        for byte in range(200):
            connection.sendall(bytes([byte]))
            assert connection.recv(9) == bytes([byte])
    finally:
        hang_up(blocked)
        release.set()


@pytest.mark.parametrize(
    ("data", "least", "most"), [(DECIMALS, 0, 0.5), (NOISE, 1, 1.01)], ids=["ints", "noise"]
)
def test_a_slow_link_is_compressed_both_ways_if_the_data_allows(relays, data, least, most):
    pair = relays()
    pair.cable.rate = 5e6
    assert echoed(pair.connect(), data) == data
    assert all(least < count / len(data) < most for count in pair.cable.counts.values())


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize(
    ("codec", "size", "at"),
    [("lz4", 1 << 20, 9000), ("raw", 1 << 20, 9000), ("raw", 999, 500), ("raw", 9, 2)],
)
def test_damage_is_reported_and_never_delivered(relays, way, codec, size, at):
    pair = relays(codec=codec)
    before = pair.cable.counts[way]
    connection = pair.connect()
    assert echoed(connection, b"first") == b"first"
    # The greeting down is 18 bytes, as is a heartbeat; a message has a header of 21.
    pair.cable.damage[way] = at + (pair.cable.counts[way] - before if way == "up" else 18 + 21 + 5)
    got = b""
    with contextlib.suppress(ConnectionResetError):
        got = echoed(connection, DECIMALS[:size])
    assert len(got) < size and DECIMALS.startswith(got)
    assert "arrived damaged" in pair.failure()


def test_a_cut_cable_is_reported(relays):
    pair = relays()
    assert echoed(pair.connect(), b"x") == b"x"
    for end in pair.cable.ends[2:]:
        hang_up(end)
    assert "lost the connection to the server" in pair.failure()
    assert "lost the connection to the client" in pair.log.get(timeout=10)


@pytest.mark.parametrize(
    ("pocld", "message"), [(None, "pocld does not answer"), (lambda _: None, "pocld on the server .* closed")]
)
def test_a_pocld_that_fails_is_reported(relays, pocld, message):
    pair = relays(pocld=(pocld, echo))
    pair.connect()
    with pytest.raises(OSError, match=message):
        raise pair.failures.get(timeout=10)


def test_other_versions_are_refused(relays):
    with pytest.raises(OSError, match="the server has 1, but the client 2"):
        relays(versions="2")


def test_a_device_that_the_server_lacks_is_refused(relays):
    with pytest.raises(ValueError, match=r"has no device 2, only 0 \(a\), 1 \(b\)"):
        relays(devices=[1, 2])


def test_a_stray_client_is_refused_and_others_go_on(relays):
    pair = relays()
    with socket.create_connection((LOOPBACK, pair.port)) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n")
        assert "does not speak as memferry's relay" in pair.log.get(timeout=10)
    assert echoed(pair.connect(), b"x") == b"x"


@pytest.mark.parametrize(
    ("listens", "message"), [(False, "cannot reach .* refused"), (True, "silent for 0.1 s")]
)
def test_a_server_that_is_absent_or_silent(listens, message):
    with ports_in_a_row(1) as (server,):
        if listens:
            server.listen()
        with (
            pytest.raises(OSError, match=message),
            near.relaying(server.getsockname(), "1", [0], "auto", 0.1, print),
        ):
            pass


@pytest.mark.parametrize("address", ["", ":1", "a:b", "a:70000", "tcp://a:1", "a/0", "me@a", "::1"])
def test_bad_addresses(address):
    with pytest.raises(ValueError, match="is not HOST"):
        near.parse_address(address)


def test_it_needs_no_dask():
    code = "import sys, memferry.cli.remote_opencl; assert not {'dask', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
