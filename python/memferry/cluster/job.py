"""What a job is: a kernel, its arguments, how each is split, and how the results are put together."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import numpy.typing as npt

from memferry.base import StrPath, at_least
from memferry.codec.frames import Frame
from memferry.memory import Array, require_plain

Key = int | str  # An argument's position or name.
Preference = Literal["any", "cpu", "gpu", "prefer-cpu", "prefer-gpu"]
WorkItems = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Part:
    """Rows `start` to `stop` of the split arrays, with `before` and `after` more rows of halo."""

    index: int
    start: int
    stop: int
    before: int = 0
    after: int = 0

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def interior(self) -> slice:
        """The rows of an array with a halo that are not halo."""
        return slice(self.before, self.before + self.rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    source: Any
    split: bool
    halo: int = 0
    shared: bool = False
    returned: bool = False
    output: StrPath | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Out:
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    reduce: Callable[[Array, Array], Array] | None = None
    fill: Any = None
    output: StrPath | None = None


@dataclasses.dataclass(frozen=True)
class Files:
    sources: tuple[str, ...]


class Splittable:
    """What stands for an array that is on the workers, or will be. Given bare, it is split by rows."""

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} must be an argument of a Job by itself, not inside another")


def rows(source: object, *, halo: int = 0, shared: bool = False) -> Input:
    """Split `source` along axis 0, as a bare array is.

    source: an array, the path of a `.npy` file or of a packed array, another Job, or a RemoteArray.
    halo: rows more on each side; fewer at the ends.
    shared: the workers can see this path, and each reads its own rows. The client need not see it.
    """
    return Input(_checked(source, shared), split=True, halo=at_least(0, halo, "halo"), shared=shared)


def whole(source: object, *, shared: bool = False) -> Input:
    """Give all of `source` to every part. It is sent once to each worker, and must not be written."""
    return Input(_checked(source, shared), split=False, shared=shared)


def inout(source: object, *, halo: int = 0, shared: bool = False, output: StrPath | None = None) -> Input:
    """As `rows`, but the kernel changes its copy, whose interior is a result. `source` stays as it is."""
    return dataclasses.replace(rows(source, halo=halo, shared=shared), returned=True, output=output)


def out(
    shape: int | Sequence[int] | None = None,
    dtype: npt.DTypeLike | None = None,
    *,
    reduce: Callable[[Array, Array], Array] | None = None,
    fill: object = None,
    output: StrPath | None = None,
) -> Out:
    """Declare a result. Each part writes its own rows of it, which are then joined.

    shape, dtype: by default, those of the first split array. A first length of -1 is that array's length.
        Any other must be a whole multiple or fraction of it.
    reduce: each part writes a whole array of `shape` instead, and this folds them in order, as `np.add` does.
    fill: what each part's array holds at first; by default 0, or the identity of `reduce`.
    output: a `.npy` file, which is written as the parts come and appears when all have. The result maps it.
    """
    lengths = None
    if shape is not None:
        given = [shape] if isinstance(shape, int | np.integer) else shape
        lengths = tuple(
            n if (axis, n) == (0, -1) else at_least(0, n, "a length") for axis, n in enumerate(given)
        )
    if dtype is not None:
        require_plain(np.empty(0, dtype))
    if reduce is None and lengths == ():
        raise ValueError("a result with no dimensions has no rows to join; give reduce=")
    if reduce is not None and (lengths is None or output is not None):
        raise ValueError("a result with reduce= needs a shape, and takes no output=")
    return Out(lengths, None if dtype is None else np.dtype(dtype), reduce, fill, output)


def files(*sources: StrPath) -> Files:
    """Give each part of a Python function a list of paths: its share of these files, globs or folders.

    The workers must all see them. The client need not.
    """
    if not sources:
        raise ValueError("files needs a path, a glob or a folder")
    return Files(tuple(os.fspath(source) for source in sources))


class Job(Splittable):
    """A kernel and its arguments, by position or by name. Nothing runs until a Cluster is given it.

    kernel: OpenCL C, a loopy kernel, or a Python function.
    arguments: arrays, which are split by rows; `rows`, `whole`, `inout`, `out` and `files`; other jobs, whose
        results stay on the workers; and constants. A Python function's parameter `part` gets the Part, and a
        kernel's `part_index`, `part_start`, `part_rows`, `part_before` and `part_after` get its fields.
    device: "any", "cpu", "gpu", "prefer-cpu" or "prefer-gpu".
    parts: how many to cut; by default four for each device, or more to keep each under 32 MiB.
    combine: takes the list of what a Python function returned for each part, and gives the job's result.
    codec: for this job's transfers, in place of the cluster's.
    size: a function from the Part to OpenCL's global size; by default, the part's rows of the first result.
    local_size, entry, build_options: OpenCL's work-group size, the kernel's name, and the compiler's options.
    """

    def __init__(
        self,
        kernel: object,
        /,
        *arguments: object,
        device: Preference = "any",
        parts: int | None = None,
        combine: Callable[[list[Any]], Any] | None = None,
        codec: str | None = None,
        size: Callable[[Part], WorkItems] | None = None,
        local_size: WorkItems | None = None,
        entry: str | None = None,
        build_options: str = "",
        **named: object,
    ) -> None:
        self.kernel = kernel
        given: dict[Key, object] = {**dict(enumerate(arguments)), **named}  # type: ignore[dict-item]
        self._arguments = {key: rows(value) if _splits(value) else value for key, value in given.items()}
        self.device = device
        self.parts = None if parts is None else at_least(1, parts, "parts")
        self.combine = combine
        self.codec = codec
        self.size = size
        self.local_size = local_size
        self.entry = entry
        self.build_options = build_options
        self._check()
        self._refuse_ambiguous_options(len(arguments))

    @property
    def _is_python(self) -> bool:
        return not isinstance(self.kernel, str) and not is_loopy(self.kernel)

    def __getitem__(self, item: int) -> "JobResult":
        """Name one of several results, as an argument of another job."""
        return JobResult(self, at_least(0, item, "a result's number"))

    __iter__ = None  # Or unpacking a Job would never end.

    def _refuse_ambiguous_options(self, by_position: int) -> None:
        if not inspect.isfunction(self.kernel):
            return
        given = {
            "device": self.device != "any",
            "parts": self.parts,
            "combine": self.combine,
            "codec": self.codec,
        }
        names = [name for name in inspect.signature(self.kernel).parameters if name != "part"]
        for name in filter(given.get, names[by_position:]):
            raise TypeError(
                f"{name} is an option of Job and a parameter of the kernel; give the kernel's by position"
            )

    def _check(self) -> None:
        values = self._arguments.values()
        declares = any(isinstance(one, Out) or (isinstance(one, Input) and one.returned) for one in values)
        if self.device not in get_args(Preference):
            raise ValueError(f"device must be one of {', '.join(get_args(Preference))}, not {self.device!r}")
        if len({one.halo for one in values if isinstance(one, Input)} - {0}) > 1:
            raise ValueError("the halos of a job must be equal")
        if self.size is not None and not callable(self.size):
            raise TypeError("size must be a function of the part, such as `lambda part: (part.rows, 16)`")
        if not isinstance(self.kernel, str) and (
            self.size or self.local_size or self.entry or self.build_options
        ):
            raise ValueError("size, local_size, entry and build_options are for OpenCL C alone")
        if declares and self.combine:
            raise ValueError("combine takes what a Python function returns; for out(), give it reduce=")
        if self._is_python:
            if not callable(self.kernel):
                raise TypeError(f"a kernel is OpenCL C, a loopy kernel or a function, not {self.kernel!r}")
            if self.device == "gpu":
                raise ValueError(
                    "a Python function runs on CPUs; for a GPU, write OpenCL C or a loopy kernel"
                )
        elif not declares:
            raise ValueError("the kernel has no result; make an argument out() or inout()")
        elif any(isinstance(one, Files) for one in values):
            raise ValueError("files() is for a Python function; for a kernel, use rows(path, shared=True)")
        elif is_loopy(self.kernel) and any(isinstance(key, int) for key in self._arguments):
            raise ValueError("a loopy kernel takes its arguments by name")


@dataclasses.dataclass(frozen=True)
class JobResult(Splittable):
    job: Job
    item: int


def is_loopy(kernel: object) -> bool:
    """Tell without importing loopy, which takes a second."""
    return hasattr(kernel, "default_entrypoint")


def _splits(value: object) -> bool:
    return isinstance(value, Splittable | Frame) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _checked(source: object, shared: bool) -> object:
    if shared and not isinstance(source, str | os.PathLike):
        raise TypeError(f"shared=True is for a path, not for a {type(source).__name__}")
    return source
