"""mf.Graph, the examples, the messages of C++ graphs that do not compile, and the bench's summary."""

import asyncio
import errno
import gc
import itertools
import json
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import memferry as mf
from memferry.cli.bench import flow
from memferry.cli.bench.race import Row

ROOT = Path(__file__).parents[2]
SCHEDULES = pytest.mark.parametrize("schedule", ["polling", "one-shot", "mixed", "adaptive"])


def graph_of(*chains):
    g = mf.Graph()
    for chain in chains:
        g += chain
    return g


def same(message):
    return message


@SCHEDULES
def test_a_stream_through_ordered_replicas(folder, schedule):
    numbers, parts = np.arange(50_000.0), []
    np.save(folder / "x.npy", numbers)
    g = graph_of(mf.stream(folder / "x.npy", tile=999) >> (mf.kernel(np.sqrt) * 3).ordered() >> parts.append)
    g.run(schedule)
    assert np.array_equal(np.concatenate(parts), np.sqrt(numbers))
    assert [(edge.producer, edge.consumer, edge.messages) for edge in g.stats] == [
        ("Stream", "sqrt", 51),
        ("sqrt", "append", 51),
    ]


@SCHEDULES
def test_ports_fan_out_fan_in_and_generators(schedule):
    def twice_if_small(number):
        if number < 3:
            yield from (number, number)

    pairs, small = [], []
    split = mf.kernel(lambda n: (None, n) if n % 2 else (n, None))
    pair, repeat = mf.kernel(lambda even, odd: (even, odd)), mf.kernel(twice_if_small)
    graph_of(
        np.arange(6) >> split >> pair >> pairs.append,
        split.output(1) >> pair.input(1),
        split.output(0) >> repeat >> small.append,
        split.output(1) >> repeat,
    ).run(schedule)
    assert pairs == [(0, 1), (2, 3), (4, 5)]
    assert sorted(small) == [0, 0, 1, 1, 2, 2]


class Tally:
    def __init__(self):
        self.counts = {}

    def __call__(self, word):
        self.counts[word] = self.counts.get(word, 0) + 1

    def at_end(self):
        yield from self.counts.items()


def test_each_replica_of_a_class_has_its_own_state_and_keys():
    counts = []
    graph_of(list("abcdefg" * 20) >> (mf.kernel(Tally) * 3).by_key(same) >> counts.append).run()
    assert sorted(counts) == [(letter, 20) for letter in "abcdefg"]


@SCHEDULES
def test_a_cycle_ends_when_it_is_empty(schedule):
    odd = []
    halve = mf.kernel(lambda n: (None, n) if n % 2 else (n // 2, None))
    graph_of([40, 7, 1024] >> halve >> halve, halve.output(1) >> odd.append).run(schedule)
    assert sorted(odd) == [1, 5, 7]


def test_replicas_run_at_once():
    barrier = threading.Barrier(3, timeout=60)
    graph_of(range(3) >> mf.kernel(lambda _: barrier.wait()) * 3).run()
    assert not barrier.broken


@SCHEDULES
def test_a_kernels_exception_comes_out_and_no_message_is_kept(schedule):
    alive = weakref.WeakSet()

    class Message:
        def __init__(self, number):
            self.number = number
            alive.add(self)

    def fussy(message):
        return message if message.number != 50 else {}["missing"]

    with pytest.raises(KeyError, match="missing") as raised:
        graph_of(map(Message, itertools.count()) >> mf.kernel(fussy) * 2 >> same).run(schedule)
    assert raised.traceback[-1].name == "fussy"
    del raised
    gc.collect()
    assert not alive


@SCHEDULES
def test_a_keys_exception_comes_out(schedule):
    with pytest.raises(TypeError, match="unhashable"):
        graph_of([1, [2]] >> mf.kernel(same) >> (mf.kernel(same) * 2).by_key(same)).run(schedule)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: mf.kernel(same) >> print, 'input 0 of "same" is not connected'),
        (lambda: mf.kernel([1]), 'output 0 of "list" is not connected'),
        (lambda: [1] >> mf.kernel(lambda a, b: 1 / 0), "input 1 of"),
        (lambda: [1] >> mf.kernel(same, outputs=2) >> print, "output 1 of"),
        (lambda: [1] >> mf.kernel(same).input(1), "takes 1 messages at once, but 2"),
        (lambda: [1] >> mf.kernel(same).capacity(0), "capacity must be at least 1"),
        (lambda: [1] >> mf.kernel(same) * -1, "replicas must be at least 0"),
        (lambda: [1] >> mf.kernel(same) * 10**30, "replicas; give 0 to 1024"),
        (lambda: mf.kernel([1]) * 2 >> print, "replicas cannot share"),
        (lambda: "ab" >> mf.kernel(Tally()) * 2 >> print, "give its class instead"),
        (lambda: [0] >> mf.kernel(asyncio.sleep), '"sleep" is async'),
        (lambda: [1] >> mf.kernel(same).ordered(), "needs inputs and outputs"),
        (lambda: [1] >> (k := mf.kernel(same)).output(1) >> (k >> mf.kernel(same)), "tuples of that many"),
        (lambda: mf.stream(np.ones(4), write_back=True) >> mf.kernel(same), "write_back"),
        (
            lambda: [1] >> (k := mf.kernel(max, "add")) >> same >> k.input(1),
            'deadlocked: "add" waits .* "same"',
        ),
        (lambda: (k := mf.kernel(lambda n: n, name="echo")) >> k, 'nothing feeds the cycle through "echo"'),
    ],
)
def test_a_bad_graph_says_what_is_wrong(build, words):
    with pytest.raises(ValueError, match=words):
        graph_of(build()).run()


def test_a_graph_runs_once_and_can_be_cancelled():
    g = mf.Graph()
    g += itertools.count() >> mf.kernel(lambda number: number == 99 and g.cancel())
    with pytest.raises(ValueError, match="no schedule"):
        g.run("fast")
    with pytest.raises(OSError, match="cancelled") as raised:
        g.run()
    assert raised.value.errno == errno.ECANCELED and g.stats[0].messages >= 100
    with pytest.raises(ValueError, match="already run"):
        g.run()


@pytest.mark.parametrize("work", ["time.sleep(600)", "sum(range(1000))"])
def test_ctrl_c_ends_the_process_whatever_the_kernel_does(work):
    program = f"""
import itertools, signal, time, memferry as mf
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
def busy(number):
    if number == 0: print(flush=True)
    while True: {work}
g = mf.Graph()
g += itertools.count() >> mf.kernel(busy) * 2
g.run()"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=60)[1]
    assert child.returncode == -signal.SIGINT and errors.endswith(b"KeyboardInterrupt\n")


def test_a_graph_draws_and_traces_itself(folder):
    g = graph_of(range(3) >> (mf.kernel(lambda n: np.ones(99_999), 'a "b"\ud800') * 2 >> len).group())
    assert "messages" not in g.dot()
    with mf.trace(folder / "trace.json"):
        g.run()
    assert r'[label="a \"b\"? * 2"]' in g.dot() and "3 messages" in g.dot() and "cluster" in g.dot()
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == 'a "b"?' for event in events) >= 3


MISTAKES = {
    "ints >> [](float) {}": "the type sent on the left of >> is not the type taken on its right",
    "sink >> sink": "the kernel on the left of >> sends nothing",
    "ints >> ints": "the kernel on the right of >> takes nothing",
    "two >> sink": "the kernel on the left of >> has several outputs; choose one with output<N>()",
    "ints >> [](int, int) {}": "the kernel on the right of >> has several inputs; choose one with input<N>()",
    "ints >> [](auto) {}": "a kernel has one signature; name its parameters' types, not auto",
    "[] { return 1; } >> sink": "a source returns std::optional<T>, empty at its end, or takes Out<T>& ports",
    "mf::Kernel(two).output<2>()": "the kernel has no such port; ports count from 0",
    "mf::Kernel([](int, mf::Out<int>) {})": "a kernel takes a port as Out<T>&",
    "mf::Kernel([](mf::Out<int>&, int) {})": "a kernel's messages come before its Out<T>& ports",
    "mf::Kernel([](int, mf::Out<int>&) { return 1; })": (
        "a kernel either returns its message or takes Out<T>& ports, not both"
    ),
    "(sink * 2).ordered()": "only a kernel with inputs and outputs can be ordered",
    "mf::Kernel(std::vector{1}) * 2": "replicas cannot share a range; replicate the kernel after it",
    "mf::broadcast(sink, [](long) {})": "each branch of a broadcast takes one and the same type",
    "mf::broadcast([](std::unique_ptr<int>) {})": (
        "a broadcast copies its messages; send a std::shared_ptr to one that cannot be"
    ),
    "mf::merge(ints, sink)": "each branch of a merge sends one and the same type",
    "mf::stateful(0, [](int&, int) { return 1; }, [](int&) { return 1.0; })": (
        "at_start and at_end send the same types as their kernel, or nothing"
    ),
}


def test_a_cpp_graph_that_does_not_fit_together_is_told_why():
    source = """#include <memferry/flow/graph.hpp>
namespace mf = memferry;
auto ints = [](mf::Out<int>&) {};
auto two = [](mf::Out<int>&, mf::Out<int>&) {};
auto sink = [](int) {};
""" + "".join(f"void mistake{at}() {{ (void)({code}); }}\n" for at, code in enumerate(MISTAKES))
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
    errors = subprocess.run(command, input=source, capture_output=True, text=True, check=False).stderr
    assert set(re.findall(r"error: static assertion failed.*?memferry: (.*)", errors)) == set(
        MISTAKES.values()
    )
    assert "Sent = int; Taken = float" in errors


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_the_example(folder, language):
    built = ROOT / "build/release/examples/log_scale"
    if language == "cpp" and not built.exists():
        pytest.skip("needs `cmake --build --preset release`")
    numbers = np.random.default_rng(1).random(1_500_001) + 1
    numbers.tofile(folder / "in")
    program = [built] if language == "cpp" else [sys.executable, ROOT / "examples/log_scale.py"]
    printed = subprocess.check_output([*program, folder / "in", folder / "out"])
    assert np.allclose(np.fromfile(folder / "out"), np.log(numbers))
    assert printed.startswith(b"digraph")


def test_the_benchs_summary_is_against_the_fastest_peer_of_each_workload():
    who = ["memferry", "threads, Boost queues", "oneTBB flow graph"]
    rates = {"a": [16, 2, 1], "b": [2, 1, 4]}
    rows = [Row("flow", case, *one, "k/s", 0) for case in rates for one in zip(who, rates[case], strict=True)]
    assert {row.case: row.value for row in flow.summary(rows)} == pytest.approx(
        {"geometric mean": 2, "worst workload": 0.5}
    )
