"""mf.Channel."""

import concurrent.futures
import multiprocessing
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import memferry as mf


@pytest.fixture
def name():
    return secrets.token_hex(8)


@pytest.fixture
def ends(name):
    with mf.Channel(name, "r") as receiver, mf.Channel(name, "w", capacity="64KiB") as sender:
        yield sender, receiver


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i2").reshape(2, 3, 4),
        np.arange(24.0).reshape(4, 6).T[::-2],
        np.zeros((0, 3), "f4"),
        np.array(7),
        np.float16(1.5),
        np.bytes_(b"ab"),
        np.array(["é", "text"]),
        np.array(["2020-02-29"], "M8[D]"),
        np.array([(1, [2.0, 3.0])], np.dtype([("é", "u1"), ("b", "f8", 2)], align=True)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_keeps_its_type_shape_and_values(ends, array):
    sender, receiver = ends
    sender.push(array)
    got = receiver.pop()
    assert (got.dtype, got.shape, got.flags.writeable) == (array.dtype, array.shape, True)
    assert np.array_equal(got, array)


def test_an_empty_string_scalar_arrives(ends):
    sender, receiver = ends
    for scalar in (np.str_(""), np.bytes_(b"")):
        sender.push(scalar)
        assert receiver.pop() == scalar


def test_any_bytes_arrive_as_bytes(ends):
    sender, receiver = ends
    for message in (b"", bytearray(b"ab"), memoryview(b"abcd")[::2]):
        sender.push(message)
    sender.close()
    assert list(receiver) == [b"", b"ab", b"ac"]
    assert receiver.pop() is None


def test_what_cannot_be_done_is_refused_by_name(ends, name):
    sender, receiver = ends
    for error, words, action in [
        (TypeError, "not str", lambda: sender.push("text")),
        (ValueError, "plain bytes", lambda: sender.push(np.array([{}]))),
        (ValueError, "plain bytes", lambda: sender.push(np.array(["a"], "T"))),
        (ValueError, "mask", lambda: sender.push(np.ma.array([1], mask=[True]))),
        (ValueError, "mode 'w'", sender.pop),
        (ValueError, "mode 'r'", lambda: receiver.push(b"")),
        (ValueError, "mode", lambda: mf.Channel("x", "rw")),
        (ValueError, "capacity", lambda: mf.Channel("x", "w", capacity=0)),
        (ValueError, "peer_user", lambda: mf.Channel("x", "w", peer_user=-1)),
        (OSError, "has a sender", lambda: mf.Channel(name, "w")),
        (TypeError, "pass the name", lambda: pickle.dumps(sender)),
        (TimeoutError, "no message", lambda: receiver.pop(timeout=0)),
        (TimeoutError, "no room", lambda: sender.push(bytes(1 << 20), timeout=0.01)),
        (ValueError, "closed", lambda: (sender.close(), sender.push(b""))),
    ]:
        with pytest.raises(error, match=words):
            action()
    assert list(receiver) == []


@pytest.mark.parametrize(
    "label", ["('|O', (1,))", "('<i8', (2,))", "('<i2', (1,))", "(", "print(1)", "(1, 2)"]
)
def test_a_false_description_is_an_error(ends, label):
    sender, receiver = ends
    sender._end.push(bytes(8), label, None)
    with pytest.raises(OSError, match="not the array it claims"):
        receiver.pop()


def test_a_sender_that_gave_up_on_a_receiver_closes_at_once(name):
    with mf.Channel(name, "w") as sender, pytest.raises(TimeoutError, match="no receiver"):
        sender.push(b"", timeout=0)
    with pytest.raises(TimeoutError, match="no receiver"):
        mf.Channel(name, "w").close(timeout=0)


def test_a_sender_that_fails_does_not_look_finished(name):
    with mf.Channel(name, "r") as receiver:
        with pytest.raises(KeyError), mf.Channel(name, "w") as sender:
            sender.push(b"part")
            raise KeyError
        assert receiver.pop() == b"part"
        with pytest.raises(BrokenPipeError, match=name):
            receiver.pop()


def test_threads_share_the_ends_with_messages_larger_than_the_ring(ends):
    sender, receiver = ends
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        readers = [pool.submit(list, receiver) for _ in range(2)]
        list(pool.map(lambda number: sender.push(np.full(number * 500, number)), range(1, 60)))
        sender.close()
        got = sorted((array for reader in readers for array in reader.result()), key=len)
    assert [(len(array), set(array.tolist())) for array in got] == [(n * 500, {n}) for n in range(1, 60)]


def test_closing_ends_another_threads_wait(ends):
    closer = threading.Timer(0.05, ends[1].close)
    closer.start()
    with pytest.raises(ValueError, match="closed"):
        ends[1].pop()
    closer.join()


def test_a_child_is_refused_an_end_that_a_thread_was_using_at_the_fork(name):
    code = """
        import os, threading, warnings
        warnings.simplefilter("ignore")
        receiver = mf.Channel(sys.argv[1], "r")
        threading.Thread(target=receiver.pop, daemon=True).start()
        def refusal():
            try:
                receiver.pop(timeout=0)
            except (TimeoutError, ValueError) as error:
                return str(error)
        while "another thread" not in refusal():
            pass
        if os.fork() == 0:
            print(refusal(), flush=True)
        else:
            os.wait()
        os._exit(0)
    """
    assert "before a fork" in run_python(code, name)


def double(name):
    with mf.Channel(f"{name}-in", "r") as requests, mf.Channel(f"{name}-out", "w") as replies:
        for array in requests:
            replies.push(array * 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_multiprocessing_child_answers(name, method):
    with mf.Channel(f"{name}-out", "r") as replies:
        with mf.Channel(f"{name}-in", "w") as requests:
            child = multiprocessing.get_context(method).Process(target=double, args=(name,))
            child.start()
            requests.push(np.arange(1e6))
        assert [array.sum() for array in replies] == [np.arange(1e6).sum() * 2]
    child.join()
    assert child.exitcode == 0


def test_a_bad_setting_is_an_error_where_a_receiver_first_meets_it(name):
    code = """
        os.environ["MEMFERRY_NODE_KINDS"] = "junk"
        sender, receiver = mf.Channel(sys.argv[1], "w"), mf.Channel(sys.argv[1], "r")
        try:
            sender.push(b"x")
            receiver.pop()
        except ValueError as error:
            print(error)
        sender.close(0)
    """
    assert "is not NODE=KIND" in run_python(code, name)


def test_ctrl_c_ends_each_kind_of_wait(name):
    code = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def interrupted(wait):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                wait()
            except KeyboardInterrupt:
                print("stopped")
        sender = mf.Channel(sys.argv[1], "w")
        interrupted(sender.close)
        receiver = mf.Channel(sys.argv[1], "r")
        interrupted(receiver.pop)
        interrupted(lambda: sender.push(bytes(1 << 23)))
        interrupted(receiver.pop)
    """
    assert run_python(code, name).split() == ["stopped"] * 4


def test_killing_both_ends_leaves_nothing(name):
    code = "import sys, memferry as mf; end = mf.Channel(*sys.argv[1:]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", code, name, "r"], **pipes) as one,
        subprocess.Popen([sys.executable, "-c", code, name, "w"], **pipes) as other,
    ):
        assert one.stdout.readline() and other.stdout.readline()
        assert name in Path("/proc/net/unix").read_text()
        for child in (one, other):
            child.send_signal(signal.SIGKILL)
    assert name not in Path("/proc/net/unix").read_text() + "".join(os.listdir("/dev/shm"))
    with mf.Channel(name, "r") as receiver:
        mf.Channel(name, "w").close()
        assert receiver.pop() is None
