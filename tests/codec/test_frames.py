"""mf.codec, and the promise that stored frames stay readable."""

import ctypes
import gc
import io
import os
import pickle
import struct
import threading
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import run_python

import memferry as mf
from memferry import _core

SAMPLES = Path(__file__).parent / "frames"
RECORD = np.dtype([("id", "<i4"), ("π", ">f8", (2,)), ("tag", [("a", "S3"), ("b", "?")])], align=True)
PLAIN = b"".join(b"%d ferries, " % (n * n % 97) for n in range(70)) + bytes(
    n**3 % 257 % 256 for n in range(500)
)


def records(shape):
    array = np.zeros(shape, RECORD)
    array["id"] = np.arange(array.size).reshape(shape)
    array["π"] = array["id"][..., None] * [0.5, 2]
    return array


ARRAYS = {
    "matrix": np.arange(6000, dtype="f4").reshape(200, 30),
    "fortran": np.asfortranarray(np.arange(6000).reshape(200, 10, 3)),
    "wide fortran": np.asfortranarray(np.arange(6000, dtype=">i2").reshape(20, 300)),
    "strided": np.arange(6000).reshape(60, 100)[::-2, 1::3].T,
    "records": records((50, 4)),
    "dates": np.arange(100).astype("M8[D]"),
    "text": np.array(["ferry", "π", ""] * 10),
    "scalar": np.array(2.5),
    "no rows": np.empty((0, 3)),
    "no columns": np.empty((20, 0)),
}
each_array = pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)


def assert_same(got, want):
    assert type(got) is type(want)
    np.testing.assert_array_equal(got, want, strict=True)


def read_as_specified(frame):
    """docs/frame.md, followed with other code than the library's. Returns the bytes and the fields."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype, xxh3.argtypes = ctypes.c_uint64, [ctypes.c_char_p, ctypes.c_size_t]
    assert frame[:10] == b"\x89MFZ\r\n\x1a\n\x01\x00"
    page_bits, chunk_size, checksum = struct.unpack_from("<HIQ", frame, 10)
    assert checksum == xxh3(frame, 16)
    at, chunks, tags, pages = 24, [], b"", []
    while True:
        form, seal = struct.unpack_from("<QQ", frame, at)
        kind, width, plain_size = form & 255, form >> 8 & 255, form >> 40
        size = form >> 16 if kind >= 254 else form >> 16 & 0xFFFFFF
        body = frame[at + 16 : at + 16 + size]
        digest = (
            int(np.bitwise_xor.reduce(np.frombuffer(body, "<u8")[-2:])) if kind == 1 else xxh3(body, size)
        )
        number = {254: len(pages), 255: 0}.get(kind, len(chunks))
        assert seal == digest ^ xxh3(struct.pack("<QQ", form, number), 16)
        if kind == 255:
            break
        if kind == 254:
            assert body == tags and len(tags) <= 16 << page_bits
            tags, pages = b"", [*pages, at]
        else:
            tags += frame[at : at + 16]
            if kind == 1:
                body = mf.codec.decode842(body, plain_size)
            elif kind:
                body = pa.decompress(body, plain_size, {2: "lz4_raw", 3: "zstd"}[kind], asbytes=True)
            if width:
                whole = plain_size // width * width
                body = np.frombuffer(body, "u1", whole).reshape(width, -1).T.tobytes() + body[whole:]
            chunks.append(body)
        at += 16 + -(-size // 8) * 8
    plain = b"".join(chunks)
    assert all(len(chunk) == chunk_size for chunk in chunks[:-1])
    assert struct.unpack_from(f"<{1 + len(pages)}Q", body) == (len(plain), *pages)
    assert frame[at + 16 + size :] == struct.pack("<Q", at) + b"\x89MFZEND\n"
    return plain, body[8 + 8 * len(pages) :]


@pytest.mark.parametrize(
    "name", ["842", "842-shuffled", "lz4", "lz4-shuffled", "zstd", "zstd-shuffled", "raw"]
)
def test_frames_of_version_1_open(name):
    stored = (SAMPLES / f"v1-{name}.mfz").read_bytes()
    assert mf.codec.decompress(stored) == mf.codec.open(io.BytesIO(stored)).read() == PLAIN
    assert read_as_specified(stored) == (PLAIN, b"")


def test_arrays_of_version_1_open():
    assert mf.codec.decompress((SAMPLES / "v1-empty.mfz").read_bytes()) == b""
    assert_same(mf.codec.load(SAMPLES / "v1-records.mfz"), records((6, 2)))
    assert_same(mf.codec.load(SAMPLES / "v1-fortran.npy.mfz"), np.arange(120, dtype="<u2").reshape(4, 30).T)


@pytest.mark.parametrize("codec", ["842", "lz4:4", "zstd:-1", "auto"])
def test_what_is_written_follows_the_specification(codec):
    array = np.asfortranarray(np.arange(40_000, dtype="<u4").reshape(-1, 8) // 64)
    plain, fields = read_as_specified(mf.codec.compress(array, codec, shuffle=True, chunk_size=128))
    assert plain == array.tobytes("F")
    assert fields == struct.pack("<II6Q8s", 1, 51, 0, 4, 1, 2, 5000, 8, b"<u4")


@each_array
def test_an_array_comes_back_by_every_route(array, folder):
    frame = mf.codec.compress(array, chunk_size=512)
    assert mf.codec.decompress(frame) == array.tobytes("A") or array.dtype == RECORD
    mf.codec.save(folder / "a.mfz", array, chunk_size=512)
    with mf.codec.open(folder / "a.mfz") as file:
        by_numpy = np.lib.format.read_array(io.BytesIO(file.read()))
    for got in (
        mf.codec.Frame(frame)[...],
        mf.codec.load(io.BytesIO(frame)),
        mf.codec.load(folder / "a.mfz"),
        by_numpy,
    ):
        assert_same(got, array)
        assert got.flags.fnc == array.flags.fnc and got.flags.writeable


@each_array
def test_a_frame_is_indexed_as_its_array_is(array):
    frame = mf.codec.Frame(mf.codec.compress(array, "lz4", chunk_size=256))
    assert (frame.shape, frame.dtype) == (array.shape, array.dtype)
    at = np.s_
    mask = np.arange(len(array) if array.ndim else 1) % 3 == 0
    for index in (
        *(
            3,
            -1,
            10**6,
            (),
            ...,
            None,
            [],
            [5, 1, 5, -2],
            [[1, 2], [7, 0]],
            mask,
            True,
            (3, 0),
            ([1, 2], [2, 0]),
        ),
        *(at[:], at[2:17], at[9:2], at[::-3], at[5 : 10**9 : 7], at[1:5, -1], at[..., 0], at[4, None, ::2]),
    ):
        try:
            want = array[index]
        except IndexError:
            with pytest.raises(IndexError):
                frame[index]
        else:
            assert_same(frame[index], want)


def test_ranges_and_seeking(folder):
    with mf.codec.open(folder / "a.mfz", "wb", "zstd", chunk_size=128) as file:
        file.writelines(PLAIN[at : at + 100] for at in range(0, len(PLAIN), 100))
    frame, room = mf.codec.Frame(folder / "a.mfz"), bytearray(50)
    assert (frame.plain_size, frame.stored_size) == (len(PLAIN), (folder / "a.mfz").stat().st_size)
    assert (frame.read(100, 300), frame.read(1200), frame.read(10**30)) == (PLAIN[100:400], PLAIN[1200:], b"")
    assert (frame.readinto(room, len(PLAIN) - 20), room[:20]) == (20, PLAIN[-20:])
    with mf.codec.open(folder / "a.mfz") as file:
        assert (file.seek(-30, os.SEEK_END), file.read()) == (len(PLAIN) - 30, PLAIN[-30:])
        assert (file.seek(5), file.read(700), file.tell()) == (5, PLAIN[5:705], 705)


def test_an_array_passes_through_a_pipe(folder):
    os.mkfifo(folder / "pipe")
    array = np.arange(1_500_000)
    writer = threading.Thread(target=mf.codec.save, args=(folder / "pipe", array, "lz4"))
    writer.start()
    assert_same(mf.codec.load(folder / "pipe"), array)
    writer.join()


def test_a_failed_write_leaves_the_old_file_and_no_frame_that_seems_whole(folder):
    mf.codec.save(folder / "a.mfz", np.arange(5))
    pipe = io.BytesIO()
    for file in (folder / "a.mfz", pipe):
        with pytest.raises(KeyError), mf.codec.open(file, "wb") as writer:
            writer.write(bytes(5 << 20))
            raise KeyError
    del writer
    gc.collect()
    assert (os.listdir(folder), mf.codec.load(folder / "a.mfz").tolist()) == (["a.mfz"], [0, 1, 2, 3, 4])
    with pytest.raises(mf.codec.FrameError, match="cut short"):
        mf.codec.open(io.BytesIO(pipe.getvalue())).read()


@pytest.mark.parametrize(
    "dtype", [b"|O", b"<f4", b"(2,)f4", b"[" * 5000, b"[('a', '|O')]", b"\xff", b"[exit()]"]
)
def test_a_lying_dtype_is_refused_and_the_bytes_stay_readable(dtype):
    writer = _core.FrameWriter("lz4", 0, 64, _core.on_threads(1))
    frame = mf.codec.Frame(writer.finish(b"A" * 16, _core.ArrayInfo(dtype, 8, [2], False, 0)))
    for use in (np.asarray, mf.stream):
        with pytest.raises(mf.codec.FrameError, match="as a dtype of 8 bytes"):
            use(frame)
    assert frame.read() == b"A" * 16


def test_bad_input_is_named():
    codec, frame = mf.codec, mf.codec.compress(PLAIN)
    for message, call in {
        "no codec is named 'gzip'": lambda: codec.compress(b"", "gzip"),
        "references": lambda: codec.compress(np.array([None])),
        "needs an array": lambda: codec.compress(b"", shuffle=True),
        "at most 8 MiB": lambda: codec.compress(b"", chunk_size="4GiB"),
        "threads must be": lambda: codec.compress(b"", threads=0),
        "more than max_size": lambda: codec.decompress(frame, max_size=100),
        "does not begin": lambda: codec.decompress(PLAIN),
        "chunk 0": lambda: codec.Frame(frame[:50] + b"damage" + frame[56:]).check(),
        "writable": lambda: codec.Frame(frame).readinto(b"read-only"),
        "TextIOWrapper": lambda: codec.open(io.BytesIO(), "rt"),
        "larger max_size": lambda: codec.decode842(codec.encode842(PLAIN), max_size=100),
        "not a bare 842": lambda: codec.decode842(codec.encode842(PLAIN)[:100], max_size=10**4),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(OSError) as raised:
        codec.decompress(frame[:-1])
    assert "cut short" in str(pickle.loads(pickle.dumps(raised.value)))


@pytest.mark.parametrize("plain", [b"", PLAIN, bytes(3 << 20)], ids=len)
def test_a_bare_stream_needs_no_exact_limit(plain):
    stream = mf.codec.encode842(plain)
    assert mf.codec.decode842(stream, max_size=len(plain)) == mf.codec.decode842(stream, 2**70) == plain


@pytest.mark.whole_process
def test_ctrl_c_ends_a_long_call_and_a_forked_child_has_threads():
    run_python("""
        import signal, threading
        # A job in the background starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = np.random.default_rng(0).integers(0, 4, 1 << 20, np.uint8)
        frame = mf.codec.compress(data, threads=2)
        if (child := os.fork()) == 0:
            os._exit(mf.codec.decompress(frame, threads=2) != data.tobytes())
        assert os.waitpid(child, 0)[1] == 0
        writer = mf._core.FrameWriter("zstd:19", 0, 65536, mf._core.on_threads(1))
        data = np.tile(data, 64)
        try:
            # The timer runs only if the GIL is free.
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            writer.write(data)
        except KeyboardInterrupt:
            # Had it got through all of the data, it would accept this array.
            try:
                writer.finish(b"", mf._core.ArrayInfo(b"|u1", 1, [len(data)], False, 0))
            except ValueError:
                sys.exit()
        sys.exit("it was not interrupted")
    """)


def test_zarr_finds_842_by_its_entry_point(folder):
    pytest.importorskip("zarr")
    # The build tree is not installed, so this stands in for what an installer writes.
    groups = tomllib.loads((SAMPLES.parents[2] / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := folder / "ferry-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ferry\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\n{k} = {v}\n" for group, names in groups.items() for k, v in names.items())
    )
    run_python(
        """
        sys.path.append(sys.argv[1])
        import zarr
        data = np.arange(60_000).reshape(300, 200)
        for version, config in (
            (2, {"id": "memferry.842", "shuffle": 8}),
            (3, {"name": "memferry.842", "configuration": {"shuffle": 8}}),
        ):
            path = f"{sys.argv[1]}/{version}.zarr"
            zarr.create_array(path, data=data, chunks=(128, 128), zarr_format=version, compressors=[config])
            assert (zarr.open_array(path)[...] == data).all()
            chunk = mf.codec.Frame(path + ("/0.0" if version == 2 else "/c/0/0"))
            assert chunk.read() == data[:128, :128].tobytes() and chunk.stored_size < chunk.plain_size / 4
        """,
        folder,
    )
