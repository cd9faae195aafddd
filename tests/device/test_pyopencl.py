"""Sharing bytes with pyopencl. A gate holds a queue still, so that a missing wait shows every time."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
from support import evict, place_or_skip, resident_bytes, save_cold

import memferry as mf
from memferry import _core

cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")


@pytest.fixture
def queue():
    return cl.CommandQueue(mf.opencl_context(place_or_skip("cl")))


@pytest.fixture(params=["memferry's context", "the program's context"])
def any_queue(request, queue):
    return queue if request.param.startswith("memferry") else cl.CommandQueue(cl.Context([queue.device]))


@contextlib.contextmanager
def gate(queue):
    """Hold all that is put on `queue` during the block."""
    event = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[event])
    try:
        yield
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)


@contextlib.contextmanager
def held_ticket(queue):
    """Give a ticket that ends after the block."""
    other = cl.CommandQueue(queue.context)
    with gate(other):
        yield mf.fill(cl_array.empty(other, 1, "u1"))


def queue_fill(array, value):
    cl.enqueue_fill_buffer(array.queue, array.base_data, array.dtype.type(value), array.offset, array.nbytes)


def queue_copy(dst, src):
    where = {"dst_offset": dst.offset, "src_offset": src.offset, "byte_count": src.nbytes}
    cl.enqueue_copy(src.queue, dst.base_data, src.base_data, **where)


def test_an_array_is_shared_and_outlives_its_source(queue):
    there = mf.empty((6, 4), "i4", place="cl")
    mf.copy(there, np.arange(24, dtype="i4"))
    shared = there[2:].to_pyopencl(queue)
    shared[1:3].fill(-1)
    assert there.to_numpy()[:, 0].tolist() == [0, 4, 8, -1, -1, 20]
    last = shared[3]
    del there, shared
    gc.collect()
    mf.fill(mf.empty((6, 4), "i4", place="cl")).wait()
    assert last.get().tolist() == [20, 21, 22, 23] and mf.where(last) == {"cl:0": 16}
    assert mf.empty((0, 3), place="cl").to_pyopencl().get().shape == (0, 3)


def test_the_consumers_queue_waits_for_the_copy(queue):
    there, result = mf.empty(1000, "i4", place="cl"), cl_array.empty(queue, 1000, "i4")
    mf.fill(there).wait()
    with held_ticket(queue) as held:
        mf.copy(there, np.arange(1000, dtype="i4"), after=held)
        queue_copy(result, there[:].to_pyopencl(queue))
        queue.flush()
        assert not held.wait(0.05)
    assert np.array_equal(result.get(), np.arange(1000))


def test_a_copy_waits_for_the_queues_that_an_array_was_lent_to(queue):
    there, back = mf.empty(1000, "i4", place="cl"), np.zeros(1000, "i4")
    with gate(queue):
        queue_fill(there.to_pyopencl(queue), 7)
        ticket = mf.copy(back, there)
        assert not ticket.wait(0.05)
    assert ticket.wait() and (back == 7).all()


@pytest.mark.parametrize("by", ["its queue", "its events"])
def test_a_copy_waits_for_the_producer(any_queue, by):
    produced, back = cl_array.to_device(any_queue, np.zeros(1000, "i4")), np.zeros(900, "i4")
    with gate(any_queue):
        queue_fill(produced, 7)
        if by == "its events":
            produced = produced.with_queue(None)
            produced.add_event(cl.enqueue_marker(any_queue))
            any_queue.flush()
        ticket = mf.copy(back, produced[100:])
        assert not ticket.wait(0.05)
    assert ticket.wait() and (back == 7).all()


@pytest.mark.parametrize("by", ["its queue", "its events"])
def test_later_work_waits_for_the_copy(any_queue, by):
    target, read = cl_array.to_device(any_queue, np.zeros(1000, "i4")), np.zeros(1000, "i4")
    with held_ticket(any_queue) as held:
        mf.copy(target, np.arange(1000, dtype="i4"), after=held)
        queue, events = (
            (any_queue, None) if by == "its queue" else (cl.CommandQueue(any_queue.context), target.events)
        )
        reading = cl.enqueue_copy(queue, read, target.data, wait_for=events, is_blocking=False)
        queue.flush()
        assert not held.wait(0.05)
    reading.wait()
    assert np.array_equal(read, np.arange(1000))


def test_a_cold_file_bypasses_the_page_cache_even_if_the_copy_must_wait(queue, folder):
    array = np.arange(3 << 20, dtype="i4")
    array.tofile(path := folder / "x")
    if not _core.File.open(path).has_direct_io:
        pytest.skip("needs a file system with direct I/O")
    evict([path])
    theirs = cl_array.empty(queue, array.shape, "i4")
    with gate(queue):
        mf.copy(theirs, np.memmap(path, "i4", "r"))
    assert np.array_equal(theirs.get(), array) and resident_bytes(path) == 0


def test_a_copy_lets_go_of_an_array_without_the_cycle_collector(queue):
    array = cl_array.zeros(queue, 1000, "i4")
    alive = weakref.ref(array)
    gc.disable()
    try:
        mf.copy(np.empty(1000, "i4"), array).wait()
        del array
        assert alive() is None
    finally:
        gc.enable()


def test_between_devices_arrays_and_overlapping_views(any_queue):
    model = np.arange(100_000, dtype="i4")
    theirs, ours = cl_array.to_device(any_queue, model), mf.empty(100_000, "i4", place="cl")
    mf.copy(theirs[1:], theirs[:-1]).wait()
    mf.copy(ours, theirs).wait()
    mf.copy(ours[:-2], ours.to_pyopencl()[2:]).wait()
    mf.fill(ours.to_pyopencl()[-2:]).wait()
    assert np.array_equal(ours.to_numpy(), [*range(1, 99_999), 0, 0])
    assert mf.copy(cl_array.empty(any_queue, 0, "i4"), model[:0]).wait()


def test_memory_is_not_reused_under_queued_work(queue):
    there, result = mf.empty(1000, "i4", place="cl"), cl_array.empty(queue, 1000, "i4")
    mf.fill(there, 1).wait()
    with gate(queue):
        queue_copy(result, there.to_pyopencl(queue))
        del there
        gc.collect()
        for array in [mf.empty(1000, "i4", place="cl") for _ in range(8)]:
            mf.fill(array, 2).wait()
    assert (result.get() == 0x01010101).all()


@pytest.mark.parametrize("write_back", [False, True])
def test_a_stream_never_runs_over_a_slow_queue(queue, folder, write_back):
    array = np.arange(40 * 4096, dtype="i4")
    result, path = cl_array.empty(queue, array.shape, "i4"), save_cold(folder / "x.npy", array)
    event = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[event])
    # The stream may stop to wait for the queue, so another thread opens the gate.
    opener = threading.Timer(0.2, event.set_status, [cl.command_execution_status.COMPLETE])
    opener.start()
    for position, tile in mf.stream(path, to="cl", tile=4096, budget="256KiB", write_back=write_back).items():
        queue_copy(result[position], tile.to_pyopencl(queue))
        if write_back:
            queue_fill(tile.to_pyopencl(queue), position.start)
    opener.join()
    assert np.array_equal(result.get(), array)
    assert np.array_equal(np.load(path), array // 4096 * 4096 if write_back else array)


def test_what_cannot_be_shared(queue):
    there, theirs = mf.empty((4, 4), place="cl"), cl_array.empty(queue, (4, 4), float)
    for strided in (theirs.T, theirs[::-1]):
        with pytest.raises(ValueError, match="the source at cl:0 is not C-contiguous"):
            mf.copy(there, strided)
        with pytest.raises(ValueError, match="the destination at cl:0 is not C-contiguous"):
            mf.fill(strided)
    with pytest.raises(ValueError, match=r'make it in mf.opencl_context\("cl:0"\)'):
        there.to_pyopencl(cl.CommandQueue(cl.Context([queue.device])))
    with pytest.raises(ValueError, match="not an OpenCL device"):
        mf.opencl_context("fast")
    with pytest.raises(TypeError, match="at cl:0, which the CPU cannot see"):
        mf.stream(theirs)
    assert not hasattr(there, "__cuda_array_interface__")
