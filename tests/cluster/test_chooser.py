"""The choice of codec and the measure of a link, on made-up clocks and speeds."""

import socket
import subprocess
import sys
import types

import numpy as np
import pytest
from distributed import protocol

from memferry.cli.bench.codec_data import sample
from memferry.cluster.transfer import batches, chooser, compress_dask, hooks, trials
from memferry.cluster.transfer.batches import Method
from memferry.cluster.transfer.chooser import Chooser
from memferry.cluster.transfer.link import _TCP_INFO, Link
from memferry.cluster.transfer.trials import Trials

SIZE = 1 << 20
RATES = {"lz4": (8e8, 2e9), "842": (7e8, 1e9), "zstd": (3e8, 1e9), "zstd:7": (5e7, 1e9)}


@pytest.fixture(autouse=True)
def steady_codecs(monkeypatch):
    """Trials give real sizes, and the times of one core with RATES."""

    def timed(plain, method):
        stored = len(batches.pack(plain, method).stored)
        return stored, *(len(plain) / rate for rate in RATES[method.codec])

    monkeypatch.setattr(trials, "_timed", timed)
    monkeypatch.setattr(trials, "_overheads", lambda: (0, 0))
    monkeypatch.setattr(chooser, "_spread", lambda: 1)


def carry(link, rate, size, count, start=1.0, pause=None):
    """Report batches that queue on a link, or else leave `pause` apart. Return when the last arrived."""
    arrived = start
    for _ in range(count):
        sent = start if pause is None else arrived + pause
        arrived = max(arrived, sent + 0.001) + size / rate
        link.delivered(size, sent, arrived)
    return arrived


def link_of(rate):
    link = Link()
    carry(link, rate, int(rate / 10), 5)
    return link


def bytes_of(kind):
    return sample(kind, SIZE).view(np.uint8)


@pytest.mark.parametrize(
    ("kind", "width", "rate", "expected"),
    [
        ("random", 1, 1e6, Method("raw")),
        ("text", 1, 1e6, Method("zstd:7")),
        ("text", 1, 5e7, Method("zstd")),
        ("text", 1, 3e8, Method("lz4")),
        ("text", 1, 1e9, Method("raw")),
        ("decimals", 8, 3e8, Method("lz4", 8)),
        ("decimals", 0, 3e8, Method("lz4", 8)),
        ("sparse matrix", 8, 5e7, Method("zstd", 0)),
        ("zeros", 1, 1e10, Method("raw")),
    ],
)
def test_the_choice_follows_the_link_and_the_data(kind, width, rate, expected):
    choice = Chooser(link_of(rate), Trials(width)).choose(bytes_of(kind))
    assert choice == expected


def test_a_short_array_on_a_fast_link_is_not_even_tried(monkeypatch):
    monkeypatch.setattr(trials, "_timed", None)
    assert Chooser(link_of(6e8), Trials(8)).choose(bytes_of("decimals")[: 200 << 10]) == Method("raw")


def test_an_unknown_link_is_measured_with_short_plain_batches():
    plain, method = Chooser(Link(), Trials(3)).next_batch(bytes_of("zeros"))
    assert method == Method("raw") and len(plain) == 131070


def test_a_named_codec_is_used_whatever_the_link():
    assert Chooser(Link(), Trials(8), "842").choose(bytes_of("decimals")) == Method("842", 8)


def test_a_busy_receiver_gets_842_if_its_device_decodes():
    for to_device, expected in ((True, "842"), (False, "raw")):
        link, plain = link_of(2e8), np.tile(bytes_of("decimals"), 8)
        choices = Chooser(link, Trials(8), to_device=to_device)
        for _ in range(3):
            link.unpack_factors["host"].add(50)
        assert choices.choose(plain).codec == expected


def test_a_busy_sender_stops_compressing():
    choices, plain = Chooser(link_of(2e8), Trials(8)), np.tile(bytes_of("decimals"), 4)
    for _ in range(2):
        method = choices.choose(plain)
        assert method.codec != "raw"
        choices.packed(batches.pack(plain, method), seconds=1)
    assert choices.choose(plain).codec == "raw"


def test_short_batches_add_up_to_show_a_busy_sender():
    choices, plain = Chooser(link_of(2e8), Trials(8)), bytes_of("decimals")
    for _ in range(4):
        choices.packed(batches.pack(plain, choices.choose(plain)), seconds=1)
    assert choices.choose(plain).codec == "raw"


def test_data_that_stops_shrinking_goes_plain_from_the_next_batch(monkeypatch):
    monkeypatch.setattr(trials, "_SHARE", 1e-9)
    choices, codecs = Chooser(link_of(5e7), Trials(1)), []
    for kind in ("text", "random", "random"):
        batch = batches.pack(bytes_of(kind), choices.choose(bytes_of(kind)))
        choices.packed(batch, 0.003)
        codecs.append(batch.codec)
    assert codecs == ["zstd", "zstd", "raw"]


def test_a_link_follows_its_rate_but_not_idleness_or_one_stall():
    link = Link()
    assert not link.measured
    now = carry(link, 1e8, SIZE, 5)
    assert link.measured and link.rate == pytest.approx(1e8)
    now = carry(link, 1e8, 40_000, 100, now, pause=0.01)
    now = carry(link, 1e6, SIZE, 1, now)
    assert link.rate == pytest.approx(1e8)
    carry(link, 1e7, SIZE, 5, now)
    assert link.rate == pytest.approx(1e7)


def test_a_peer_that_answers_late_is_not_taken_for_a_slow_link():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        told, untold = Link(), Link()
        for second in range(1, 6):
            for _ in range(4):
                near.sendall(bytes(1 << 15))
                far.recv(1 << 15, socket.MSG_WAITALL)
            told.delivered(1 << 19, second, second + 1, near)
            untold.delivered(1 << 19, second, second + 1)
    assert untold.rate == 1 << 19 and told.rate > 10 * untold.rate


def test_a_link_that_slows_down_is_noticed_after_one_batch():
    link = Link()
    for second, rate in enumerate([10**9] * 30 + [10**7]):
        over = types.SimpleNamespace(getsockopt=lambda *_, rate=rate: _TCP_INFO.pack(0, rate))
        link.delivered(8 << 20, second, second + (8 << 20) / rate, over)
    assert link.rate == pytest.approx(1e7)


def test_the_chooser_needs_no_dask():
    code = "import sys, memferry.cluster.transfer.chooser; sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "rate", "most"), [("decimals", 1.2e8, 0.3), ("decimals", 1e10, None), ("random", 1e7, None)]
)
def test_dasks_own_messages_shrink_where_that_pays(monkeypatch, kind, rate, most):
    compress_dask()
    monkeypatch.setattr(hooks.network, "rate", rate)
    array = sample(kind, SIZE)
    frames = protocol.dumps({"x": protocol.to_serialize(array)}, context={"compression": "memferry"})
    size = sum(memoryview(frame).nbytes for frame in frames)
    assert size < most * SIZE if most else size > SIZE
    received = protocol.loads(frames)["x"]
    assert np.array_equal(received, array) and received.flags.writeable
