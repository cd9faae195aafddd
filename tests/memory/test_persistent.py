import numpy as np
import pytest
from support import run_python

import memferry as mf


@pytest.fixture
def store(folder, monkeypatch):
    monkeypatch.setenv("MEMFERRY_PMEM_ON_DISK", "1")
    return mf.PersistentStore(f"pmem:{folder}")


def test_an_array_outlives_its_process(store):
    run_python(
        """
        store = mf.PersistentStore(sys.argv[1])
        points = store.create("points é", (3, 2), [("x", ">f4"), ("tag", "S3", 2)])
        mf.copy(points["x"][:, 1], np.arange(3, dtype=">f4")).wait()
        points["tag"][2, 0, 1] = b"end"
        mf.persist(points[2])
        store.create("first", 5000, "i2", init=lambda new: mf.copy(new, np.arange(5000, dtype="i2")))
        store.create("scalar", (), "M8[s]")
        store.create("none", (0, 4))
        os._exit(0)
        """,
        store.place,
    )
    assert store.list() == {"first": 10_000, "none": 0, "points é": 60, "scalar": 8}
    points = store.open("points é")
    assert points["x"].tolist() == [[0, 0], [0, 1], [0, 2]] and points["tag"][2, 0, 1] == b"end"
    assert np.array_equal(store.open("first"), np.arange(5000))
    assert (store.open("none").shape, store.open("scalar").dtype) == ((0, 4), "M8[s]")
    store.remove("points é")
    assert "points é" not in store.list() and points["x"][2, 1] == 2
    assert (store.granularity, mf.where(points)) == ("page", {store.place.name: 60})


def test_opens_a_file_of_version_one(store, folder):
    """Every later version must open these very bytes."""
    header = bytes.fromhex("6d656d66 65727279 01000000 4d000000 00100000 00000000")
    record = bytes.fromhex("00000000 00000000 0c000000 00000000 00000000 15000000") + b"numpy ('<i2', (2, 3))"
    trailer = header + record + bytes.fromhex("94eecf73df781d3e")
    items = bytes.fromhex("0000 0100 0200 0300 0400 0500")
    (folder / "old.pmem").write_bytes(items.ljust(4096, b"\0") + trailer.ljust(4096, b"\0"))
    assert store.list() == {"old": 12}
    assert store.open("old").tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_pmem_place_serves_arrays_streams_and_caches(store):
    array = mf.empty(300_000, "i8", place=store.place)
    mf.fill(array, 0).wait()
    for tile in mf.stream(array, tile=70_000, write_back=True):
        tile[:] += 2
    assert array.sum() == 600_000
    source = np.arange(50_000)
    cache = mf.Cache(store.place.name, capacity="1MiB", copy=True)
    for copy in [*mf.stream(source, to=store.place.name), cache.access(source).wait()]:
        assert np.array_equal(copy, source) and list(mf.where(copy)) == [store.place]
    assert store.list() == {}


def test_mistakes_are_named_and_leave_nothing(store, monkeypatch):
    store.create("a", 1)
    for error, words, mistake in [
        (FileExistsError, "already has 'a'", lambda: store.create("a", 1)),
        (FileNotFoundError, "no buffer named 'b'", lambda: store.open("b")),
        (FileNotFoundError, "no buffer named 'b'", lambda: store.remove("b")),
        (ValueError, "no '/'", lambda: store.create("../b", 1)),
        (TypeError, "must be a str", lambda: store.open(7)),
        (ValueError, "references", lambda: store.create("b", 1, object)),
        (ValueError, "too big|too large", lambda: store.create("b", (0, 2**62, 2**62))),
        (MemoryError, "which holds", lambda: store.create("b", (2**40, 2**40))),
        (ZeroDivisionError, "division", lambda: store.create("b", 1, init=lambda new: 1 // 0)),
        (ValueError, "persistent memory", lambda: mf.persist(np.zeros(3))),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert store.list() == {"a": 8}
    monkeypatch.delenv("MEMFERRY_PMEM_ON_DISK")
    with pytest.raises(ValueError, match="not on persistent memory with DAX"):
        mf.empty(1, place=store.place)


def test_a_note_from_elsewhere_cannot_make_references(store):
    store._store.create(b"raw", 3, b"three bytes", None)
    assert store.open("raw").tolist() == [0, 0, 0]
    for number, note in enumerate([b"numpy ('O', (1,))", b"numpy ('f8', (2,))", b"numpy (", b"numpy 1"]):
        store._store.create(b"%d" % number, 8, note, None)
        with pytest.raises(ValueError, match="describes no array"):
            store.open(str(number))


def test_a_process_may_exit_with_durable_copies_in_flight(store):
    code = "for _ in range(20): mf.fill(mf.empty(200_000, place=sys.argv[1]), 1)\nprint('left')"
    assert run_python(code, store.place) == "left"


@pytest.mark.whole_process
def test_a_buffer_that_cannot_be_mapped_is_an_error(store):
    code = """
        import resource
        store = mf.PersistentStore(sys.argv[1])
        store.create("first", 1)
        kept = resource.getrlimit(resource.RLIMIT_AS)
        taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + (4 << 20), kept[1]))
        try:
            store.create("large", 64 << 20, "u1")
        except MemoryError as error:
            print(error)
        """
    assert "cannot map" in run_python(code, store.place)
    assert list(store.list()) == ["first"]
