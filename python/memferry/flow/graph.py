"""Graphs of kernels, for work that releases the GIL, as most of NumPy's does."""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
from typing import Literal, Self, get_args

from memferry import _core
from memferry.flow.kernels import Chain, Kernel, Port, Replica, kernel

__all__ = ["Graph", "kernel"]

Schedule = Literal["polling", "one-shot", "mixed", "adaptive"]

# After Ctrl-C, a kernel that is still inside a call is left to end by itself.
_SECONDS_TO_STOP = 0.5


@dataclasses.dataclass(frozen=True)
class EdgeStats:
    producer: str
    consumer: str
    messages: int
    queued: int  # Of those, how many went through a queue.
    blocked: float  # The seconds that producers slept because the edge was full.


class Graph:
    """Kernels joined by queues; see `kernel`. An output that is joined to several sends each the same object.

    >>> squares, g = [], Graph()
    >>> g += range(5) >> (kernel(lambda n: n * n) * 2).ordered() >> squares.append
    >>> g.run()
    >>> squares
    [0, 1, 4, 9, 16]
    """

    def __init__(self) -> None:
        self._kernels: dict[Kernel, int] = {}
        self._wires: list[tuple[Port, Port]] = []
        self._groups: list[list[Kernel]] = []
        self._running: _core.Graph | None = None
        self._cancelled = False
        self._report: tuple[list[EdgeStats], str] | None = None

    def __iadd__(self, chain: Chain) -> Self:
        if not isinstance(chain, Chain):
            raise TypeError(f"a graph takes kernels joined by >>, not {type(chain).__name__}; see mf.kernel")
        for one in chain._kernels():
            self._kernels.setdefault(one, len(self._kernels))
        self._wires += chain._wires
        self._groups += chain._groups
        return self

    def run(self, schedule: Schedule = "polling") -> None:
        """Run the kernels until all have ended. A graph runs once.

        Raises ValueError before anything runs if a port is unconnected, and later if kernels deadlock.
        A kernel's exception stops the others and is raised here, as is KeyboardInterrupt.
        With "polling", each replica stays on a thread of its own.
        """
        if schedule not in get_args(Schedule):
            raise ValueError(
                f"there is no schedule {schedule!r}; give one of {', '.join(get_args(Schedule))}"
            )
        if self._report or self._running:
            raise ValueError("this graph has already run; build a new one")
        self._running = core = self._build()
        if self._cancelled:
            core.cancel()
        done: concurrent.futures.Future[None] = concurrent.futures.Future()
        arguments = (core, get_args(Schedule).index(schedule), done)
        try:
            threading.Thread(target=self._supervise, args=arguments, name="mf-graph", daemon=True).start()
            # A signal that another thread receives does not end a wait.
            while not concurrent.futures.wait([done], 0.1).done:
                pass
        except BaseException:
            core.cancel()
            concurrent.futures.wait([done], _SECONDS_TO_STOP)
            raise
        done.result()

    def cancel(self) -> None:
        """Stop the run, or the one to come, which raises OSError with ECANCELED. Any thread may call it."""
        self._cancelled = True
        if core := self._running:
            core.cancel()

    @property
    def stats(self) -> list[EdgeStats]:
        """Each edge's traffic, which is 0 until the run is over."""
        return list((self._report or _report_of(self._build()))[0])

    def dot(self) -> str:
        """Return the graph in Graphviz's DOT language, with each edge's traffic once it has run."""
        return (self._report or _report_of(self._build()))[1]

    def _supervise(self, core: _core.Graph, schedule: int, done: concurrent.futures.Future[None]) -> None:
        try:
            try:
                core.run(schedule)
            finally:
                # A graph that was refused can be mended and run.
                self._report = _report_of(core) if core.has_run() else None
                self._running = None
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    def _build(self) -> _core.Graph:
        inputs_joined: dict[Kernel, int] = collections.Counter()
        outputs_joined: dict[Kernel, int] = collections.Counter()
        for (producer, out), (consumer, into) in self._wires:
            outputs_joined[producer] = max(outputs_joined[producer], out + 1)
            inputs_joined[consumer] = max(inputs_joined[consumer], into + 1)
        core = _core.Graph()
        for one in self._kernels:
            it = one._settings
            inputs, outputs = it.ports(inputs_joined[one], outputs_joined[one])
            core.add_kernel(
                it.name.encode(errors="replace").decode(),
                inputs,
                outputs,
                functools.partial(Replica, it, outputs),
                starts=hasattr(it.code, "at_start"),
                replicas=it.replicas,
                ordered=it.ordered,
                hash_key=it.hash_key,
                capacity=it.capacity,
                grow_to=it.grow_to,
            )
        for (producer, out), (consumer, into) in self._wires:
            core.join(self._kernels[producer], out, self._kernels[consumer], into)
        for members in self._groups:
            core.group([self._kernels[one] for one in members])
        return core


def _report_of(core: _core.Graph) -> tuple[list[EdgeStats], str]:
    return [EdgeStats(*edge) for edge in core.stats()], core.dot()
