"""`memferry pack` and `memferry unpack`."""

import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import small_disk

import memferry as mf
from memferry.cli.main import main

COMMAND = [sys.executable, "-m", "memferry"]
TEXT = b"".join(b"line %d\n" % number for number in range(20_000))


@pytest.fixture
def run(folder):
    def run(*words, status=0, given=b"", prefix=()):
        result = subprocess.run(
            [*prefix, *COMMAND, *words], cwd=folder, input=given, capture_output=True, check=False
        )
        assert (result.returncode, result.stderr.count(b"\n")) == (status, int(status != 0)), result.stderr
        return result.stderr.decode() if status else result.stdout

    return run


@pytest.fixture
def call(folder, monkeypatch, capsys):
    """As `run`, but in this process, since most of a run's time goes on starting."""

    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["memferry", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        said = capsys.readouterr().err
        assert (ended.value.code or 0, said.count("\n")) == (status, int(status != 0)), said
        return said

    monkeypatch.chdir(folder)
    return call


def test_a_npy_file_comes_back_byte_for_byte_and_streams_while_packed(call, folder):
    array = np.asfortranarray(np.arange(60_000).reshape(-1, 3))
    np.save(path := folder / "a.npy", array)
    path.write_bytes(original := path.read_bytes() + b"and a tail")
    path.chmod(0o640)
    os.utime(path, (1e9, 1e9))
    call("pack", "a.npy")
    assert (folder / "a.npy.mfz").stat().st_size < len(original) / 4
    assert (np.concatenate(list(mf.stream(folder / "a.npy.mfz", tile=999))) == array).all()
    path.unlink()
    call("unpack", "a.npy.mfz")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, path.stat().st_mtime) == (original, 0o640, 1e9)


def test_a_npy_file_that_is_cut_short_is_packed_as_bytes(call, folder):
    np.save(folder / "a.npy", np.arange(1000))
    cut = (folder / "a.npy").read_bytes()[:-8]
    (folder / "a.npy").write_bytes(cut)
    call("pack", "a.npy")
    frame = mf.codec.Frame(folder / "a.npy.mfz")
    assert (frame.read(), frame.dtype) == (cut, np.uint8)


def test_pipes(run):
    frame = run("pack", "-", "-", "--codec", "842", "--chunk-size", "4KiB", "--shuffle", "2", given=TEXT)
    assert frame == mf.codec.compress(TEXT, "842", chunk_size=4096, shuffle=2)
    assert run("unpack", given=frame) == TEXT
    assert "standard input is damaged: other bytes follow" in run(
        "unpack", "-t", given=frame + b"x", status=1
    )


def test_nothing_is_overwritten_unasked_or_by_a_failure(call, folder):
    (folder / "text").write_bytes(TEXT)
    (folder / "old").write_bytes(b"old")
    (folder / "link").hardlink_to(folder / "text")
    (folder / "cut.mfz").write_bytes(mf.codec.compress(TEXT)[:-100])
    assert "old exists; give --force" in call("pack", "text", "old", status=1)
    assert "is the input too" in call("pack", "-f", "text", "link", status=1)
    assert "cut.mfz is damaged: it is cut short" in call("unpack", "-f", "cut.mfz", "old", status=1)
    assert "cannot read missing: No such file" in call("pack", "-f", "missing", "old", status=1)
    assert "name OUT too" in call("unpack", "text", status=1)
    assert "there are 842" in call("pack", "text", "--codec", "gzip", status=2)
    assert sorted(os.listdir(folder)) == ["cut.mfz", "link", "old", "text"]
    assert ((folder / "old").read_bytes(), (folder / "text").read_bytes()) == (b"old", TEXT)
    call("pack", "--force", "text", "old")
    call("unpack", "--test", "old")
    assert mf.codec.Frame(folder / "old").read() == TEXT


def test_a_full_disk_is_named(run, folder):
    (folder / "small").mkdir()
    said = run(
        "pack", "-", "small/out", given=os.urandom(2 << 20), prefix=small_disk(folder / "small"), status=1
    )
    assert "cannot write small/out: No space left" in said


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_pack_leaves_the_earlier_output(ending, folder):
    (folder / "old").write_bytes(b"old")
    with subprocess.Popen(
        [*COMMAND, "pack", "-f", "-", "old"],
        cwd=folder,
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as packer:
        packer.stdin.write(bytes(17 << 20))
        packer.stdin.flush()
        assert len(os.listdir(folder)) == 2
        packer.send_signal(ending)
        assert packer.wait() == 128 + ending
    assert (os.listdir(folder), (folder / "old").read_bytes()) == (["old"], b"old")


def test_a_terminal_gets_a_question_and_a_summary_but_no_frame(folder):
    def on_terminal(*words, typed=b""):
        ours, theirs = pty.openpty()
        os.write(ours, typed)
        status = subprocess.call([*COMMAND, *words], cwd=folder, stdin=theirs, stdout=theirs, stderr=theirs)
        os.write(theirs, b"the end")
        shown = b""
        while b"the end" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours), os.close(theirs)
        return f"{status} {shown.decode()}"

    (folder / "text").write_bytes(TEXT)
    (folder / "text.mfz").write_bytes(b"old")
    assert on_terminal("pack", "text", "-").startswith("1 memferry: a frame is not written to a terminal")
    assert on_terminal("unpack").startswith("1 memferry: a frame is not read from a terminal")
    shown = on_terminal("pack", "text", typed=b"y\n")
    assert shown.startswith("0") and "replace it?" in shown and "text: 204" in shown
    assert mf.codec.Frame(folder / "text.mfz").read() == TEXT
