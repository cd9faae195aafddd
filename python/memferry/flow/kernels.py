"""Kernels, and the chains that `>>` makes of them."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

from memferry.base import at_least
from memferry.cache.streams import Stream

Port = tuple["Kernel", int]


def kernel(code: object, name: str | None = None, *, outputs: int | None = None) -> "Kernel":
    """Return a kernel, which `>>` joins to others. Beside one, `>>` also takes `code` as it is.

    code: a callable, which takes a message from each input and returns the one to send. None sends
        nothing, and a generator sends each item. Replicas share it, unless it is a class, of which each
        gets an instance. Its `at_start()` and `at_end()`, if it has them, send in the same way.
        A source is an iterable, such as a stream, or a function of no arguments that returns one.
    outputs: how many it has; by default, as many as are joined. With several, what it sends is a tuple
        with a message or None for each.
    """
    return Kernel(code, name, outputs)


class Chain:
    """Kernels that are joined. It does nothing until it is added to a Graph."""

    __array_ufunc__ = None  # So that `array >> kernel` comes here.

    def __init__(
        self,
        head: Port,
        tail: Port,
        wires: Iterable[tuple[Port, Port]] = (),
        groups: Iterable[list["Kernel"]] = (),
    ) -> None:
        self._head, self._tail, self._wires, self._groups = head, tail, list(wires), list(groups)

    def __rshift__(self, other: object) -> "Chain":
        after = other if isinstance(other, Chain) else kernel(other)
        wires = [*self._wires, (self._tail, after._head), *after._wires]
        return Chain(self._head, after._tail, wires, self._groups + after._groups)

    def __rrshift__(self, other: object) -> "Chain":
        return kernel(other) >> self

    def group(self) -> "Chain":
        """Hint that the traffic inside is heavy, so that its messages should stay on one core."""
        return Chain(self._head, self._tail, self._wires, [*self._groups, self._kernels()])

    def _kernels(self) -> list["Kernel"]:
        return [self._head[0], *(end[0] for wire in self._wires for end in wire)]


class Kernel(Chain):
    """One kernel, which several chains may reach; see `kernel`. Each setting changes it and returns it."""

    def __init__(self, code: object, name: str | None, outputs: int | None) -> None:
        if not callable(code) and not isinstance(code, Iterable):
            raise TypeError(f"a kernel is a callable or an iterable, not {type(code).__name__}")
        super().__init__((self, 0), (self, 0))
        own_name = str(getattr(code, "__name__", type(code).__name__)).replace("<lambda>", "")
        self._settings = Settings(
            code,
            own_name if name is None else name,
            None if outputs is None else at_least(0, outputs, "outputs"),
        )

    def __mul__(self, count: int) -> Self:
        """Run `count` replicas. 0 hints that one has so little to do that its producers should run it."""
        self._settings.replicas = at_least(0, count, "the count of replicas")
        return self

    def ordered(self) -> Self:
        """Make the replicas send what one would, in the same order."""
        self._settings.ordered = True
        return self

    def by_key(self, key: Callable[[Any], Hashable]) -> Self:
        """Send messages whose `key(message)` is equal to the same replica, in order."""
        self._settings.hash_key = lambda message: hash(key(message))
        return self

    def capacity(self, messages: int, grow_to: int | None = None) -> Self:
        """Let that many messages wait in each queue into it, or let the queue grow to `grow_to`."""
        self._settings.capacity = at_least(1, messages, "a capacity")
        self._settings.grow_to = None if grow_to is None else at_least(messages, grow_to, "grow_to")
        return self

    def input(self, port: int) -> Chain:
        """Return the kernel with that input chosen for `>>`."""
        return Chain((self, _port_number(port)), (self, 0))

    def output(self, port: int) -> Chain:
        """Return the kernel with that output chosen for `>>`."""
        return Chain((self, 0), (self, _port_number(port)))


def _port_number(port: int) -> int:
    if not 0 <= operator.index(port) < 1024:
        raise ValueError(f"there is no port {port}; ports count from 0 to 1023")
    return operator.index(port)


def _is_async(code: object) -> bool:
    return inspect.iscoroutinefunction(code) or inspect.isasyncgenfunction(code)


@dataclasses.dataclass
class Settings:
    code: Any
    name: str
    outputs: int | None
    replicas: int = 1
    ordered: bool = False
    hash_key: Callable[[Any], int] | None = None
    capacity: int | None = None
    grow_to: int | None = None

    def ports(self, inputs_joined: int, outputs_joined: int) -> tuple[int, int]:
        """Return how many inputs and outputs the kernel has, or raise ValueError if it cannot have them."""
        least, most = self._arguments()
        inputs = max(inputs_joined, least)
        outputs = max(outputs_joined, inputs == 0) if self.outputs is None else self.outputs
        has_hooks = hasattr(self.code, "at_start") or hasattr(self.code, "at_end")
        faults = {
            "is async, and a graph awaits nothing; give a plain function": _is_async(self.code),
            f"takes {most} messages at once, but {inputs_joined} inputs are joined": inputs_joined > most,
            f"has {outputs} outputs, but {outputs_joined} are joined": outputs_joined > outputs,
            "is an iterable, which replicas cannot share": self.replicas > 1 and not callable(self.code),
            "has at_start or at_end, so replicas cannot share it; give its class instead": (
                self.replicas > 1 and has_hooks and not inspect.isclass(self.code)
            ),
            "needs inputs and outputs to be ordered": self.ordered and 0 in (inputs, outputs),
            "needs exactly one input to be split by key": self.hash_key is not None and inputs != 1,
        }
        for fault in filter(faults.get, faults):
            raise ValueError(f'"{self.name or "lambda"}" {fault}')
        return inputs, outputs

    def _arguments(self) -> tuple[int, float]:
        """Return the least and the most messages that the code takes."""
        if not callable(self.code):
            return 0, 0
        is_class = inspect.isclass(self.code) and "__call__" in dir(self.code)
        try:
            parameters = list(
                inspect.signature(self.code.__call__ if is_class else self.code).parameters.values()
            )
        except ValueError:
            return 1, float("inf")
        positional = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][is_class:]
        least = sum(one.default is one.empty for one in positional)
        if any(one.kind == one.VAR_POSITIONAL for one in parameters):
            return max(least, 1), float("inf")
        return least, len(positional)


class Replica:
    """One running copy of a kernel, as the runtime calls it."""

    def __init__(self, settings: Settings, outputs: int, send: Callable[[int, object], None]) -> None:
        code = settings.code
        self._code: Any = code() if inspect.isclass(code) and "__call__" in dir(code) else code
        self._name, self._outputs, self._send = settings.name or "lambda", outputs, send

    def start(self, _: list[object]) -> None:
        if hasattr(self._code, "at_start"):
            self._send_result(self._code.at_start())

    def end(self, _: list[object]) -> None:
        if hasattr(self._code, "at_end"):
            self._send_result(self._code.at_end())

    def step(self, messages: list[object]) -> None:
        if messages:
            return self._send_result(self._code(*messages))
        from_stream = isinstance(self._code, Stream)
        for item in self._code() if callable(self._code) else self._code:
            if from_stream:
                _refuse_write_back(item)
            self._send_one(item)

    def _send_result(self, result: object) -> None:
        for one in result if inspect.isgenerator(result) else [result]:
            self._send_one(one)

    def _send_one(self, message: object) -> None:
        if message is None or self._outputs == 0:
            return
        if self._outputs == 1:
            return self._send(0, message)
        if not isinstance(message, tuple) or len(message) != self._outputs:
            raise ValueError(
                f'"{self._name}" has {self._outputs} outputs, so it must send tuples of that many'
            )
        for port, one in enumerate(message):
            if one is not None:
                self._send(port, one)


def _refuse_write_back(step: Any) -> None:
    if any(tile.flags.writeable for tile in (step if isinstance(step, tuple) else [step])):
        raise ValueError(
            "a stream with write_back cannot be a source, since it writes a tile back before later "
            "kernels have it; write the results in a sink"
        )
