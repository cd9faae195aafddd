"""The work that the faults strike.

A workload is a generator. It prepares, and yields a function that is called under the faults. It then gets
that call's error, or None, and checks what is left on the disk with the faults off.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from peer import message, stored_array

import memferry as mf

ROWS, WIDTH = 3000, 401  # Over the 8 MiB from which a mapped file is copied as a file, and in no way aligned.
CODECS = ["842", "lz4", "zstd", "raw", "auto"]
EARLIER = b"an earlier output"
WORKLOADS = {}


def workload(*, forks=False, spared=(), share=1, kills=None):
    """Enrol a workload, for that `share` of the rounds that have none of the faults in `spared`.

    With `forks` a forked child may do it, since the function that it yields checks everything.
    `kills` is the fault that only it can inject, so it runs in each round that has that fault.
    """

    def enrol(function):
        function.forks, function.spared, function.share, function.kills = forks, set(spared), share, kills
        WORKLOADS[function.__name__] = function
        return function

    return enrol


class Inputs:
    """A runner's files, and the values that they hold."""

    def __init__(self, folder, seed):
        self.values = np.random.default_rng(seed).integers(0, 10_000, (ROWS, WIDTH))
        flat = self.values.ravel()[:300_000]
        self.table = pa.table({"id": np.arange(len(flat)), "a": flat % 100, "b": flat})
        self.npy, self.frame = folder / "values.npy", folder / "values.npy.mfz"
        np.save(self.npy, self.values)
        mf.codec.save(self.frame, self.values, "lz4", shuffle=True)
        self.tables = [folder / name for name in ("t.arrow", "lz4.arrow", "t.arrows", "t.parquet")]
        for path in self.tables[:3]:
            options = pa.ipc.IpcWriteOptions(compression="lz4" if "lz4" in path.name else None)
            new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
            with new(path, self.table.schema, options=options) as writer:
                writer.write_table(self.table, 40_000)
        pa.parquet.write_table(self.table, self.tables[3], row_group_size=40_000)
        self.cache = mf.Cache("fast", "12MiB")
        self.cluster = None


def cold(path):
    with open(path, "rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def same(found, wanted):
    assert found.shape == wanted.shape, f"the shape is {found.shape}, not {wanted.shape}"
    assert (found == wanted).all(), f"a wrong value at {np.argwhere(found != wanted)[0]}"


def some_rows(rng, least=1):
    start = rng.randrange(ROWS - least)
    return slice(start, rng.randint(start + least, ROWS))


def earlier_output(trial, name):
    path = trial.small_disk / name
    path.write_bytes(EARLIER)
    return path


def whole_or_as_before(path, error, check, litter_allowed=False):
    assert litter_allowed or os.listdir(path.parent) == [path.name], f"litter: {os.listdir(path.parent)}"
    if error is None or path.read_bytes() != EARLIER:
        check()


@workload(forks=True)
def copies(trial, inputs, rng):
    rows = some_rows(rng, least=2700)
    mapped = np.load(cold(inputs.npy), mmap_mode="r")[rows]

    def act():
        first = mf.empty(mapped.shape, mapped.dtype, place=rng.choice(["fast", "file"]), prefault=True)
        second = mf.empty(mapped.shape[::-1], mapped.dtype)
        if rng.random() < 0.3:
            dropped = mf.copy(mf.empty(mapped.shape, mapped.dtype), mapped)
            dropped.cancel()
        mf.copy(second, first.T, after=mf.copy(first, mapped)).wait()
        same(second.T, inputs.values[rows])
        mf.copy(first[1:], first[:-1]).wait()
        same(first[1:], inputs.values[rows][:-1])

    yield act


@workload(forks=True)
def arenas(trial, inputs, rng):
    wanted = inputs.values[some_rows(rng)]

    def act():
        arena = mf.Arena("local", rng.choice([None, "4MiB"]), spill=True)
        with mf.place(arena):
            parts = [part.copy() for part in np.array_split(wanted, rng.randint(1, 200))]
        # Where the kernel's calls are forbidden it fails, and the bytes must still be there.
        with contextlib.suppress(ValueError if os.environ.get("SOAK_CONFINED") else ()):
            mf.migrate(rng.choice([arena, parts]), "big", exclusive=rng.random() < 0.5).wait()
        del arena
        same(np.concatenate(parts), wanted)

    yield act


@workload(forks=True)
def packed_memory(trial, inputs, rng):
    wanted = inputs.values[some_rows(rng)]

    def act():
        packed = mf.empty(wanted.shape, wanted.dtype, place="packed")
        mf.copy(packed, wanted).wait()
        for rows, tile in mf.stream(packed, budget="4MiB").items():
            same(tile, wanted[rows])

    yield act


@workload(forks=True)
def streams(trial, inputs, rng):
    source = cold(rng.choice([inputs.npy, inputs.frame]))
    order = rng.choice([None, None, rng.sample(range(ROWS), 200)])

    def act():
        seen = 0
        for rows, tile in mf.stream(source, budget="8MiB", tile=rng.randint(20, 200), order=order).items():
            same(tile, inputs.values[rows])
            seen += len(tile)
        assert seen == len(order or inputs.values)

    yield act


def changed_in_place(trial, inputs, rng, change, **options):
    """Stream `values` into a sparse file of zeros. After a failure, each byte is old or new."""
    wanted = inputs.values[some_rows(rng)]
    path = rng.choice([trial.folder, trial.small_disk]) / "written.npy"
    np.lib.format.open_memmap(path, "w+", wanted.dtype, wanted.shape)
    cold(path)

    def act():
        with mf.stream(wanted, path, write_back=[False, True], budget="8MiB", **options) as stream:
            for old, new in stream:
                change(new, old)

    error = yield act
    found = np.load(path)
    if error is None:
        same(found, wanted)
    assert ((found.view("u1") == wanted.view("u1")) | (found.view("u1") == 0)).all(), "a wrong byte"


@workload()
def write_back(trial, inputs, rng):
    return changed_in_place(trial, inputs, rng, np.copyto, halo=rng.choice([0, 3]))


# PoCL and DuckDB end the process when the C library has no memory for them.
@workload(spared=["memory limit"])
def opencl_tiles(trial, inputs, rng):
    return changed_in_place(trial, inputs, rng, lambda new, old: mf.copy(new, old).wait(), to="cl")


@workload(forks=True)
def caches(trial, inputs, rng):
    mapped = np.load(cold(inputs.npy), mmap_mode="r")
    own = inputs.values[:500].copy()

    def act():
        cache = rng.choice([inputs.cache, mf.Cache(rng.choice(["fast", "packed"]), "6MiB", copy=True)])
        starts = [rng.randrange(0, ROWS, 250) for _ in range(8)]
        for start, entry in [(start, cache.access(mapped[start : start + 250])) for start in starts]:
            same(np.asarray(entry.wait()), inputs.values[start : start + 250])
        for _ in range(3):
            same(np.asarray(cache.access(own).wait()), own)
            cache.invalidate(own[7])
            own[7] += 1

    yield act


def read_table(path):
    if path.suffix == ".arrow":
        return pa.ipc.open_file(path.read_bytes()).read_all()
    return pa.parquet.read_table(path) if path.suffix == ".parquet" else pa.csv.read_csv(path)


def a_query(trial, inputs, rng):
    """Return SQL, its output file, and a check of that."""
    bound = rng.randint(1, 60)
    path = earlier_output(trial, rng.choice(["out.arrow", "out.parquet", "out.csv"]))
    sql = f"select id, b from '{cold(rng.choice(inputs.tables))}' where a < {bound} order by id"
    wanted = inputs.table.filter(inputs.table["a"].to_numpy() < bound).select(["id", "b"])

    def check():
        found = read_table(path).cast(wanted.schema)  # A column may be marked as having no nulls.
        assert found.equals(wanted), f"{sql} gave {len(found)} rows: {found}"

    return sql, path, check


@workload(spared=["memory limit", "fork"])
def queries(trial, inputs, rng):
    sql, path, check = a_query(trial, inputs, rng)
    options = {"cache": rng.choice([None, inputs.cache]), "budget": rng.choice([None, "128MiB"])}
    error = yield lambda: mf.sql(sql, output=path, **options)
    whole_or_as_before(path, error, check)


@workload(spared=["memory limit"])
def scans(trial, inputs, rng):
    path, cache = cold(rng.choice(inputs.tables)), rng.choice([None, inputs.cache])

    def act():
        found = mf.scan(path, ["b", "id"], budget="4MiB", cache=cache).read_all()
        assert found.equals(inputs.table.select(["b", "id"])), "wrong rows"

    yield act


@workload()
def frames(trial, inputs, rng):
    wanted, rows = inputs.values[some_rows(rng)], some_rows(rng)
    path = earlier_output(trial, "saved.mfz")
    cold(inputs.frame)

    def act():
        same(mf.codec.Frame(inputs.frame)[rows], inputs.values[rows])
        plain = wanted[:300].tobytes()
        assert mf.codec.decompress(mf.codec.compress(plain, rng.choice(CODECS))) == plain, "a wrong byte"
        mf.codec.save(path, wanted, rng.choice(CODECS), shuffle=rng.random() < 0.5)

    error = yield act
    whole_or_as_before(path, error, lambda: same(mf.codec.load(path), wanted))


@workload(spared=["memory limit", "Ctrl-C"], share=0.3, kills="killed command")
def commands(trial, inputs, rng):
    verb = rng.choice(["pack", "unpack", "query"])
    if verb == "query":
        sql, path, check = a_query(trial, inputs, rng)
        arguments = [sql, "--output", path]
    else:
        path = earlier_output(trial, "out")
        arguments = ["--force", cold(inputs.npy if verb == "pack" else inputs.frame), path]

        def check():
            same(mf.codec.load(path) if verb == "pack" else np.load(path), inputs.values)

    endings = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
    ending = rng.choice(endings) if "killed command" in trial.faults.chosen else None
    stopped = []

    def act():
        command = [sys.executable, "-m", "memferry", verb, *arguments]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while ending and process.poll() is None and len(os.listdir(path.parent)) == 1:
                time.sleep(0.001)
            if ending:
                process.send_signal(ending)
            said = process.communicate()[1]
        if ending and process.returncode in (-ending, 128 + ending) and not said:
            trial.faults.count("killed command")
            stopped.append(ending)
        elif process.returncode:
            assert process.returncode == 1 and re.fullmatch("memferry: .+\n", said), (command, ending, said)
            raise (MemoryError if re.search("memory", said) else OSError)(said)

    error = yield act
    whole_or_as_before(path, error or stopped or None, check, litter_allowed=signal.SIGKILL in stopped)


@contextlib.contextmanager
def peer(*arguments):
    """Give a process of peer.py that is ready. No fault but a kill reaches it."""
    command = [sys.executable, Path(__file__).with_name("peer.py"), *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "LD_PRELOAD": ""}) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def kill(trial, process, fault):
    process.kill()
    if process.wait() == -signal.SIGKILL:
        trial.faults.count(fault)


@workload(kills="killed writer")
def stores(trial, inputs, rng):
    store = mf.PersistentStore(f"pmem:{trial.folder}")
    killing = "killed writer" in trial.faults.chosen
    names = [str(rng.randrange(1000, 10**6)) for _ in range(3)]

    def act():
        for name in names:
            wanted = stored_array(name)
            store.create(name, wanted.shape, wanted.dtype, init=lambda new, old=wanted: mf.copy(new, old))
            same(store.open(name), wanted)
        store.remove(names[0])

    with peer("store", trial.folder) if killing else contextlib.nullcontext() as other:
        error = yield act
        if killing:
            kill(trial, other, "killed writer")
    assert error or {name for name in store.list() if name in names} == set(names[1:])
    assert {f"{name}.pmem" for name in store.list()} == set(os.listdir(trial.folder)), "a half-made buffer"
    for name in store.list():
        same(store.open(name), stored_array(name))


@workload(share=0.5, kills="killed peer")
def channels(trial, inputs, rng):
    name, seed, count = f"soak-{rng.getrandbits(60)}", rng.getrandbits(30), 60
    last = rng.randrange(1, count // 2) if "killed peer" in trial.faults.chosen else None

    def act():
        with (
            contextlib.suppress(BrokenPipeError if last else ()),
            mf.Channel(f"{name}-back", "r") as back,
            mf.Channel(f"{name}-out", "w", capacity="256KiB") as out,
        ):
            for index in range(count):
                out.push(message(seed + index))
                if index == last:
                    kill(trial, other, "killed peer")
                echo = back.pop()
                assert echo is not None, "a broken stream ended as a whole one does"
                same(echo, message(seed + index))
            assert last is None, "a killed peer went on"

    with peer("echo", name) as other:
        yield act


@workload(spared=["memory limit"])
def graphs(trial, inputs, rng):
    source = cold(rng.choice([inputs.npy, inputs.frame]))

    def act():
        sums, graph = [], mf.Graph()
        add = mf.kernel(lambda item: (item[0].start, item[1].sum(axis=1)))
        graph += mf.stream(source, tile=50, budget="8MiB").items() >> add * rng.randint(1, 4) >> sums.append
        graph.run(rng.choice(["polling", "one-shot", "mixed", "adaptive"]))
        sums.sort(key=lambda item: item[0])
        same(np.concatenate([part for _, part in sums]), inputs.values.sum(axis=1))

    yield act


# Dask's event loop is a thread of this process, and does not survive a lack of memory.
@workload(spared=["memory limit", "fork"], kills="killed worker")
def cluster_jobs(trial, inputs, rng):
    from memferry.cluster import Job, out, rows

    if inputs.cluster is not None:
        try:
            inputs.cluster.client.wait_for_workers(2, timeout=30)
        except TimeoutError:  # Dask's nanny gives up on a worker that dies as it starts.
            inputs.cluster.close()
            inputs.cluster = None
    if inputs.cluster is None:
        inputs.cluster = mf.cluster.connect(workers=2, threads_per_worker=1)
    client = inputs.cluster.client
    # The last round's victim may still be listed.
    victim = rng.choice(sorted(client.run(os.getpid, on_error="ignore").values()))
    path, step = earlier_output(trial, "result.npy"), rng.randrange(1000)
    source = rng.choice([inputs.values, cold(inputs.npy), cold(inputs.frame)])

    def add(tile, result):
        time.sleep(0.01)
        result[:] = tile + step

    def act():
        first = Job(add, rows(source), out(), parts=12, codec=rng.choice(["auto", "raw", "842", "lz4"]))
        future = inputs.cluster.submit(Job(add, first, out(output=path)))
        try:
            if "killed worker" in trial.faults.chosen:
                share = rng.uniform(0.1, 0.8)
                while future.progress < share and not future.done():
                    time.sleep(0.002)
                if not future.done():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(victim, signal.SIGKILL)
                        trial.faults.count("killed worker")
            future.result()
        finally:
            future.cancel()

    error = yield act
    # A job that has ended frees its parts and its file a moment later. If it never does, that is a hang.
    while len(os.listdir(path.parent)) > 1 or any(client.has_what().values()):
        time.sleep(0.02)
    whole_or_as_before(path, error, lambda: same(np.load(path), inputs.values + 2 * step))
