import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_arrow
from tables import every_type, numbers

import memferry as mf

KINDS = {"file": {}, "lz4": {"compression": "lz4"}, "stream": {"stream": True}, "parquet": None}


def write(path, table, kind, rows):
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        write_arrow(path, table, rows=rows, **KINDS[kind])
    return path


READERS = [
    lambda path: mf.scan(path).read_all(),
    lambda path: mf.sql("from t", {"t": path}),
    lambda path: mf.sql("select count(*) from t", {"t": path}),
]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (b"ARROW1", "damaged"),
        (b"a,b\n1,2\n", "does not start like"),
        (b"\x93NUMPY", "stream"),
    ],
)
def test_what_is_no_table_is_named(folder, contents, words, read):
    (folder / "t.arrow").write_bytes(contents)
    with pytest.raises(ValueError, match=f"t.arrow .*{words}"):
        read(folder / "t.arrow")


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_an_error(folder, kind, read):
    path = write(folder / "cut", numbers(100_000, "ab"), kind, 30_000)
    for share in (0.9999, 0.6, 0.0001):
        os.truncate(path, int(path.stat().st_size * share) | 1)
        with pytest.raises((ValueError, OSError), match="cut"):
            read(path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_short_under_the_scan_is_an_error(folder, kind):
    path = write(folder / "t", numbers(2_000_000, "ab"), kind, 50_000)
    batches = iter(mf.scan(path, budget="4MiB"))
    assert next(batches)["a"][0].as_py() == 0
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(OSError, match="cut short"):
        list(batches)


@pytest.mark.parametrize("kind", ["file", "lz4"])
@pytest.mark.parametrize("rows", [999, -5, 777 + 2**56])
def test_a_count_does_not_trust_a_damaged_header(folder, kind, rows):
    path = write(folder / "t", pa.table({"a": [0] * 777}), kind, None)
    path.write_bytes(path.read_bytes().replace(np.int64(777).tobytes(), np.int64(rows).tobytes(), 1))
    with pytest.raises(ValueError, match="damaged"):
        mf.sql("select count(*) from t", {"t": path})


def test_a_stream_cut_between_batches_is_an_error(folder):
    path = write(folder / "t", numbers(100, "a"), "stream", 50)
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(ValueError, match="no end-of-stream marker"):
        mf.scan(path).read_all()


@pytest.mark.parametrize("copy", [False, True])
def test_a_stream_cut_after_any_message_is_an_error(folder, copy):
    batches = [pa.record_batch({"d": pa.array([word] * 2).dictionary_encode()}) for word in "xyz"]
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    whole = sink.getvalue().to_pybytes()
    source = pa.BufferReader(whole)
    ends = [source.tell() for _ in pa.ipc.MessageReader.open_stream(source)]
    for end in ends:
        (path := folder / f"cut at {end}").write_bytes(whole[:end])
        with pytest.raises(ValueError, match="no end-of-stream marker"):
            list(mf.scan(path, copy=copy))
    (path := folder / "ends with a dictionary").write_bytes(whole[: ends[-2]] + whole[-8:])
    assert sum(map(len, mf.scan(path, copy=copy))) == 4


def test_nested_columns_of_one_large_batch_notice_a_cut(folder):
    path = write_arrow(folder / "t", pa.table({"lists": [[1, 2, 3]] * 200_000}))
    batches = iter(mf.scan(path, budget="1MiB"))
    next(batches)
    os.truncate(path, 4096)
    with pytest.raises(OSError, match="cut short"):
        next(batches)


@pytest.mark.parametrize("budget", [None, "1KiB"])
@pytest.mark.parametrize(
    ("column", "sound", "spoilt"),
    [
        (pa.array(["ab"] * 200), [40, 42], [40, 1 << 30]),
        (pa.array([[1, 2]] * 200), [40, 42], [40, -5]),
        (pa.array(["a long enough text"] * 200, pa.string_view()), [0, 360], [7, 360]),
        (pa.array(["ab"] * 200, pa.string_view()), [2, 0x6261], [999, 0x6261]),
        (pa.array(map(str, range(200))).dictionary_encode(), [0, 1, 2, 3], [0, 1, -2, 3]),
    ],
)
def test_a_column_that_points_outside_its_bytes_never_reaches_the_engine(
    folder, column, sound, spoilt, budget
):
    path = write_arrow(folder / "t", pa.table({"c": column}))
    before, found, after = path.read_bytes().rpartition(np.array(sound, "i4").tobytes())
    assert found
    path.write_bytes(before + np.array(spoilt, "i4").tobytes() + after)
    with pytest.raises(ValueError, match="damaged"):
        mf.scan(path, budget=budget).read_all()
    with pytest.raises(ValueError, match="damaged"):
        mf.sql("from t", {"t": path})


@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_gives_an_error_or_arrays_that_are_safe_to_use(folder, kind):
    table = every_type(20).drop_columns(
        ["sparse", "dense", "runs", "list view", "pairs"] * (kind == "parquet")
    )
    sound = write(folder / "t", table, kind, 8).read_bytes()
    rng = random.Random(1)
    errors = 0
    for _ in range(int(os.environ.get("DAMAGE_ROUNDS", "150"))):
        data = bytearray(sound)
        at = rng.randrange(len(data) // 4) * 4
        data[at : at + 4] = rng.choice([0, 1, 0x7FFFFFFF, 0xFFFFFFFF, rng.getrandbits(12)]).to_bytes(
            4, "little"
        )
        (folder / "t").unlink()
        (folder / "t").write_bytes(data)
        try:
            for batch in mf.scan(folder / "t", budget=rng.choice([None, "1KiB"])):
                batch.validate()
                pa.concat_batches([batch, batch])  # Follows every offset.
        except pa.ArrowNotImplementedError:
            pass
        except (ValueError, MemoryError) as error:
            assert str(folder / "t") in str(error)
            errors += 1
    assert errors > 10
