"""load_tensors, against the safetensors package and against files that lie."""

import gc
import json
import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import counting_reads, evict, place_or_skip, resident_bytes

import memferry as mf
from memferry import _core
from memferry.device import dlpack

DTYPES = [*"?BbHhIiQqefdF", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@pytest.fixture(params=[None, "fast", "cl", pytest.param("gpu", marks=pytest.mark.gpu)])
def to(request):
    return request.param and place_or_skip(request.param)


def random_array(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return raw.view(dtype).reshape(shape)


def contents(tensors):
    on_host = {name: t.to_numpy() if isinstance(t, mf.DeviceArray) else t for name, t in tensors.items()}
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in on_host.items()}


def write(path, header, data=b"", padding=0):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(start, stop, dtype="U8", shape=None):
    return {
        "dtype": dtype,
        "shape": [stop - start] if shape is None else shape,
        "data_offsets": [start, stop],
    }


def write_shards(folder, shards):
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}


@pytest.mark.parametrize("cold", [True, False])
def test_every_dtype_and_shape_that_the_package_writes(folder, to, cold):
    shapes = [(), (0,), (3, 0, 2), (1,), (7, 5), (301, 257)]
    tensors = {
        f"{np.dtype(dtype)} {shape} é": random_array(shape, dtype, seed)
        for seed, dtype in enumerate(DTYPES)
        for shape in shapes
    }
    save_file(tensors, folder / "m.safetensors", metadata={"format": "pt"})
    if cold:
        evict([folder / "m.safetensors"])
    loaded = mf.load_tensors(folder / "m.safetensors", to)
    assert contents(loaded) == contents(tensors)
    assert all(isinstance(one, mf.DeviceArray) == (to in ("cl:0", "gpu:0")) for one in loaded.values())


@pytest.mark.parametrize("padding", range(0, 8, 3))
@pytest.mark.parametrize("cold", [True, False])
def test_tensors_at_odd_offsets_come_aligned(folder, to, padding, cold):
    tensors = {"odd": random_array((3,), "u1"), "long": random_array((600_001,), "f8")}
    header = {"long": entry(3, 4_800_011, "F64", [600_001]), "odd": entry(0, 3)}
    path = write(folder / "m", header, b"".join(t.tobytes() for t in tensors.values()), padding)
    if cold:
        evict([path])
    loaded = mf.load_tensors(path, to)
    assert contents(loaded) == contents(tensors)
    assert isinstance(loaded["long"], mf.DeviceArray) or loaded["long"].flags.aligned


def test_the_rarer_dtypes_and_those_of_less_than_a_byte(folder):
    kinds = {"F8_E4M3FNUZ": [12], "F8_E5M2FNUZ": [12], "F8_E8M0": [12], "F4": [3, 8], "F6_E2M3": [2, 8]}
    kinds["F6_E3M2"] = [8, 2]
    header = {
        kind: entry(12 * at, 12 * at + 12, kind, shape) for at, (kind, shape) in enumerate(kinds.items())
    }
    loaded = mf.load_tensors(write(folder / "m", header, bytes(range(72))))
    assert [(str(t.dtype), t.shape) for t in loaded.values()] == [
        *[(f"float8_{name}", (12,)) for name in ("e4m3fnuz", "e5m2fnuz", "e8m0fnu")],
        *[("uint8", shape) for shape in ((3, 4), (2, 6), (12,))],
    ]
    assert b"".join(t.tobytes() for t in loaded.values()) == bytes(range(72))


def test_bfloat16_and_fp8_pass_through_dlpack_in_place(folder):
    save_file({str(at): random_array((4, 6), dtype) for at, dtype in enumerate(DTYPES[-3:])}, folder / "m")
    loaded = mf.load_tensors(folder / "m")
    for name, item in zip("012", [(4, 16, 1), (10, 8, 1), (12, 8, 1)], strict=True):
        view = loaded[name][1:, ::2]
        described = _core.read_dlpack(view.__dlpack__(max_version=(1, 0)))
        assert described == (view.ctypes.data, 0, item, [3, 3], [6, 2], 0)
        assert dlpack.borrow_host_array(view).tobytes() == view.tobytes()


def test_a_cold_file_is_read_once_past_the_page_cache(folder, to):
    tensors = {name: random_array((1 << 20,), "f4") for name in "abc"}
    save_file(tensors, path := folder / "m")
    if not _core.File.open(path).has_direct_io:
        pytest.skip("needs a file system with direct I/O")
    mf.load_tensors(path, to)
    evict([path])
    with counting_reads() as read:
        loaded = mf.load_tensors(path, to, names=["b"])
    assert contents(loaded) == contents({"b": tensors["b"]})
    assert read.bytes == pytest.approx(4 << 20, rel=0.05) and resident_bytes(path) == 0


@pytest.mark.parametrize("copy", [False, True])
def test_resident_tensors_are_used_in_place_and_changes_stay_private(folder, copy):
    save_file({"a": np.zeros(1 << 17, "u1"), "b": np.zeros(1 << 17, "u1")}, path := folder / "m")
    loaded = mf.load_tensors(path, copy=copy)
    loaded["a"][:] = 1
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x07")
    assert loaded["b"][-1] == (0 if copy else 7) and not load_file(path)["a"].any()


def test_no_descriptor_outlives_the_tensors(folder):
    save_file({"a": np.zeros(1 << 17, "u1"), "b": np.zeros(3)}, folder / "m")
    mf.load_tensors(folder / "m", copy=True)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    mf.load_tensors(folder / "m")
    kept = mf.load_tensors(folder / "m", copy=True)
    assert len(os.listdir("/proc/self/fd")) == before and len(kept) == 2


def test_a_choice_of_names(folder):
    save_file({name: np.zeros(1) for name in ("h.0.bias", "h.0.weight", "head")}, path := folder / "m")
    assert list(mf.load_tensors(path, names=iter(["head", "h.0.bias", "head"]))) == ["head", "h.0.bias"]
    assert list(mf.load_tensors(path, names="head")) == ["head"]
    assert sorted(mf.load_tensors(path, names=re.compile(r"h\.").match)) == ["h.0.bias", "h.0.weight"]
    assert mf.load_tensors(path, names=[]) == {}
    with pytest.raises(ValueError, match="no tensor named 'h.0.wieght'; did you mean 'h.0.weight'"):
        mf.load_tensors(path, names=["h.0.wieght"])


def test_shards_by_index_through_links_and_without_an_index(folder, to):
    (blobs := folder / "blobs").mkdir()
    (snapshot := folder / "snapshot").mkdir()
    shards = {f"{n}.safetensors": {f"{n}.{k}": random_array((9, n), "f2", k) for k in (0, 1)} for n in (1, 2)}
    tensors = write_shards(snapshot, shards)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")
    index = snapshot / "model.safetensors.index.json"
    save_file(tensors, snapshot / "consolidated.safetensors")
    assert (
        contents(mf.load_tensors(snapshot, to)) == contents(mf.load_tensors(index, to)) == contents(tensors)
    )
    index.unlink()
    with pytest.raises(ValueError, match="both .*1.safetensors and .*consolidated.safetensors have '1.0'"):
        mf.load_tensors(snapshot, to)
    (snapshot / "consolidated.safetensors").unlink()
    assert contents(mf.load_tensors(snapshot, to)) == contents(tensors)


def test_only_the_shards_of_the_chosen_names_are_opened(folder):
    write_shards(folder, {"one": {"a": np.ones(2)}, "two": {"b": np.ones(2)}})
    (folder / "two").unlink()
    assert list(mf.load_tensors(folder, names=["a"])) == ["a"]
    with pytest.raises(FileNotFoundError, match="two"):
        mf.load_tensors(folder)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        *[
            ({"weight_map": {"a": name}}, "not a file inside")
            for name in ("../m", "x/../../m", "", ".", "m\0")
        ],
        ({"weight_map": {"a": "{outside}"}}, "not a file inside"),
        ({"weight_map": {"b": "m"}}, "puts 'b' in m, which has no such tensor"),
        ({"weight_map": {"a": 1}}, "needs a weight_map"),
        ({}, "needs a weight_map"),
        ([], "not an object"),
    ],
)
def test_a_bad_index(folder, index, message):
    (inner := folder / "inner").mkdir()
    for where in (folder, inner):
        save_file({"a": np.ones(1)}, where / "m")
    (inner / "model.safetensors.index.json").write_text(json.dumps(index).replace("{outside}", f"{folder}/m"))
    with pytest.raises(ValueError, match=message):
        mf.load_tensors(inner)


def test_paths_that_hold_no_single_model(folder):
    with pytest.raises(FileNotFoundError, match=r"no \*.safetensors file"):
        mf.load_tensors(folder)
    with pytest.raises(FileNotFoundError, match="missing"):
        mf.load_tensors(folder / "missing")
    os.mkfifo(folder / "pipe")
    with pytest.raises((OSError, ValueError), match="regular file"):
        mf.load_tensors(folder / "pipe")
    for name in "ab":
        (folder / f"{name}.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match="several indexes"):
        mf.load_tensors(folder)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 9)}, "truncated or its offsets lie: 'a' ends at byte"),
        ({"a": entry(0, 2**62)}, "truncated or its offsets lie"),
        ({"a": entry(0, 8), "b": entry(4, 8)}, "'b' overlaps 'a'"),
        ({"a": entry(0, 2), "b": entry(4, 8)}, "2 bytes before 'b' belong to no tensor"),
        ({"a": entry(0, 5)}, "last 3 bytes belong to no tensor"),
        ({"a": entry(0, 8, "F32", [3])}, "is 12 bytes, but its offsets span 8"),
        ({"a": entry(0, 8, "F4", [15])}, "is 60 bits"),
        ({"a": entry(8, 0, shape=[8])}, "impossible data_offsets"),
        ({"a": entry(-8, 0)}, "impossible data_offsets"),
        ({"a": entry(0, 8.0, shape=[8])}, "impossible data_offsets"),
        *[
            ({"a": entry(0, 8, shape=s)}, "impossible shape")
            for s in ([-2, -4], [True, 8], 8, [1] * 65 + [8])
        ],
        ({"a": entry(0, 0, shape=[0, 2**62, 2**62])}, "impossible shape"),
        ({"a": entry(0, 8, "F128")}, "unknown dtype 'F128'"),
        ({"a": entry(0, 8, ["U8"])}, "unknown dtype"),
        ({"a": {"dtype": "U8"}}, "needs a dtype, a shape and data_offsets"),
        ({"a": None}, "needs a dtype"),
        (b'{"a": 1, "a": 2}', "names 'a' twice"),
        (b"[]", "not an object"),
        *[(text, "JSON is damaged") for text in (b"", b'{"a', b'{"\xff": 1}')],
        pytest.param(b"[" * 100_000, "JSON is damaged", id="deep"),
    ],
)
def test_a_header_that_lies(folder, header, message):
    with pytest.raises(ValueError, match=f"cannot read .*/m as a safetensors file: .*{message}"):
        mf.load_tensors(write(folder / "m", header, bytes(8)))


@pytest.mark.parametrize(
    ("start", "size", "message"),
    [
        (b"", 0, "0 bytes, too few"),
        ((50).to_bytes(8, "little"), 40, "truncated: its header claims 50 bytes"),
        ((10**8 + 1).to_bytes(8, "little"), 2 * 10**8, "the format allows 100000000"),
        (b"PK\x03\x04\0\0\x08\x08", 100, "is it another format"),
        (b"version ", 130, "Git LFS pointer"),
    ],
)
def test_a_file_with_no_header(folder, start, size, message):
    (folder / "m").write_bytes(start)
    os.truncate(folder / "m", size)
    with pytest.raises(ValueError, match=message):
        mf.load_tensors(folder / "m")


def test_a_damaged_header_is_refused_or_read_as_the_package_reads_it(folder):
    save_file({"a": np.arange(6.0).reshape(2, 3), "b": np.arange(4, dtype="i2")}, path := folder / "m")
    good, chance, accepted = path.read_bytes(), random.Random(7), 0
    for _ in range(400):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good) - 56)] = chance.choice(b'0123468 ,-.e"[]{}IU\0')
        path.write_bytes(damaged)
        try:
            ours = contents(mf.load_tensors(path))
        except ValueError:
            with pytest.raises(Exception, match="header|JSON"):
                load_file(path)
        else:
            assert ours == contents(load_file(path))
            accepted += 1
    assert 0 < accepted < 100


def test_distilgpt2_from_the_hubs_cache():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:  # Its HTTP client's errors come through as they are.
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    expected = load_file(path)
    assert expected["transformer.wte.weight"].shape == (50257, 768)
    for place in ("local", "cl"):
        loaded = mf.load_tensors(os.path.dirname(path), place_or_skip(place))
        assert loaded.keys() == expected.keys()
        for name, tensor in loaded.items():
            assert np.array_equal(tensor.to_numpy() if place == "cl" else tensor, expected[name])
