import array
import asyncio
import os
import time
import weakref

import numpy as np
import pytest
from support import resident_bytes, run_python, save_cold

import memferry as mf

LARGE = 5_000_000


@pytest.mark.parametrize("engine", [None, "cpu"])
@pytest.mark.parametrize("size", [0, 1, 1000, LARGE])
def test_copies(size, engine):
    src, dst = np.arange(size), np.zeros(size, int)
    ticket = mf.copy(dst, src, engine=engine)
    assert ticket.wait() and ticket.done()
    np.testing.assert_array_equal(dst, src)


def test_takes_any_buffer():
    dst = np.zeros(2, "<u2")
    mf.copy(dst, b"\1\0\0\1").wait()
    assert dst.tolist() == [1, 256]
    numbers = array.array("d", [0, 0])
    mf.copy(memoryview(numbers), np.array([[1.5], [2.5]])).wait()
    assert numbers.tolist() == [1.5, 2.5]
    days = np.zeros(1, "M8[D]")
    mf.copy(days, np.array(["2020-02-29"], "M8[D]")).wait()
    assert str(days[0]) == "2020-02-29"


@pytest.mark.parametrize("side", [30, 900])
@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[1:], a[:-1]),
        lambda a: (a[:-1], a[1:]),
        lambda a: (a, a.T),
        lambda a: (a[::-1], a),
        lambda a: (a[:, 1::2], a[:, ::2]),
        lambda a: (a, np.broadcast_to(a[3], a.shape)),
    ],
)
def test_overlapping_and_strided_views_copy_as_in_numpy(views, side):
    ours, theirs = (np.arange(side * side).reshape(side, side) for _ in range(2))
    mf.copy(*views(ours)).wait()
    np.copyto(*views(theirs))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[5:, 1:3], np.s_[::-2]])
def test_fills_only_the_view(index):
    ours, theirs = (np.zeros((400_000, 4), "u2") for _ in range(2))
    mf.fill(ours[index], 1).wait()
    theirs[index] = 257
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("dst", "src", "error", "words"),
    [
        (b"abc", b"def", ValueError, "read-only"),
        (np.zeros(3), np.zeros(4), ValueError, "24 bytes and the source 32"),
        (np.zeros(3), np.zeros(3, "i8"), ValueError, "does not cast"),
        (np.zeros((2, 3)), np.zeros((2, 3)).T, ValueError, "C-contiguous"),
        (np.zeros(3, object), np.zeros(3, object), ValueError, "references"),
        ([0, 0], [1, 2], TypeError, "not list"),
    ],
)
def test_bad_ends_are_named(dst, src, error, words):
    with pytest.raises(error, match=words):
        mf.copy(dst, src)


def test_a_cold_mapping_is_read_past_the_page_cache(folder):
    path = save_cold(folder / "a.npy", np.arange(LARGE))
    dst = np.zeros(LARGE, int)
    mf.copy(dst, np.load(path, mmap_mode="r")).wait()
    np.testing.assert_array_equal(dst, np.arange(LARGE))
    assert resident_bytes(path) < 1 << 20


def test_two_maps_of_one_file_may_overlap(folder):
    path = save_cold(folder / "a.npy", np.arange(500_000))
    mf.copy(np.load(path, mmap_mode="r+")[1000:], np.load(path, mmap_mode="r")[:-1000]).wait()
    np.testing.assert_array_equal(np.load(path)[1000:], np.arange(499_000))


def test_chained_tickets_keep_their_order():
    first, second, third = np.arange(LARGE), np.zeros(LARGE, int), np.zeros(LARGE, int)
    mf.copy(third, second, after=mf.copy(second, first)).wait()
    np.testing.assert_array_equal(third, first)


def test_a_cancelled_copy_raises():
    dst, src = np.zeros(LARGE), np.ones(LARGE)
    last = None
    for _ in range(50):
        last = mf.copy(dst, src, after=last)
    last.cancel()
    with pytest.raises(OSError, match="cancelled"):
        last.wait()


def test_can_be_awaited():
    async def both(dst):
        await asyncio.gather(mf.copy(dst[0], np.full(LARGE, 1.0)), mf.copy(dst[1], np.full(LARGE, 2.0)))

    dst = np.zeros((2, LARGE))
    asyncio.run(both(dst))
    assert dst.sum(axis=1).tolist() == [LARGE, 2 * LARGE]


def test_a_dropped_ticket_keeps_its_ends_until_the_copy_ends_and_no_longer():
    dst, src = np.zeros(LARGE), np.ones(LARGE)
    alive = weakref.ref(src)
    mf.copy(dst, src)
    del src
    while alive() is not None:
        time.sleep(0.001)
    assert dst.all()


@pytest.mark.whole_process
def test_importing_starts_no_thread_and_loads_no_heavy_package():
    code = """
        import subprocess
        check = "import memferry, os, sys; print(len(os.listdir('/proc/self/task')), 'numpy' in sys.modules)"
        subprocess.run([sys.executable, "-c", check])
    """
    assert run_python(code) == "1 False"


@pytest.mark.whole_process
def test_a_process_may_exit_with_copies_in_flight():
    code = """
        import threading
        def forever():
            while True:
                mf.copy(np.empty(1 << 21), np.empty(1 << 21)).wait()
        def streaming(x=np.ones(1 << 22), stream=mf.stream):
            while True:
                list(map(len, stream(x, copy=True)))
        for work in (forever, streaming):
            threading.Thread(target=work, daemon=True).start()
        tickets = [mf.copy(np.empty(1 << 22), np.empty(1 << 22)) for _ in range(8)]
        print("leaving")
    """
    for _ in range(3):
        assert run_python(code) == "leaving"


@pytest.mark.whole_process
def test_ctrl_c_ends_a_wait():
    code = """
        import signal
        dst, src, last = np.zeros(1 << 24), np.ones(1 << 24), None
        for _ in range(20_000):
            last = mf.copy(dst, src, after=last)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            last.wait()
        except KeyboardInterrupt:
            print(last.done())
    """
    assert run_python(code) == "False"


@pytest.mark.whole_process
@pytest.mark.parametrize("io_uring", ["0", "1"])
def test_a_fork_does_not_lock_out_the_reads_that_it_waits_for(io_uring, folder):
    code = """
        import ctypes, signal, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        signal.alarm(100)
        # Another library's handler, which runs after those of memferry's locks that are first used later.
        dawdle = ctypes.CFUNCTYPE(None)(lambda: time.sleep(0.02))
        ctypes.CDLL(None).__register_atfork(dawdle, None, None, None)
        mapped, room = np.load(sys.argv[1], mmap_mode="r"), mf.empty(32 << 20, "u1")
        for _ in range(3):
            # Misaligned, so each read takes a buffer.
            ticket = mf.copy(room[1:], mapped[:-1], engine="file")
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            ticket.wait()
        print(room[1:].all())
        """
    path = save_cold(folder / "x.npy", np.ones(32 << 20, "u1"))
    assert run_python(code, path, env={**os.environ, "MEMFERRY_IO_URING": io_uring}) == "True"
