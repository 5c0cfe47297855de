"""What a back end must offer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod
from traceback import walk_tb
from typing import Any, NoReturn, Protocol

import numpy as np

from rankproof.errors import RankproofError, first_line
from rankproof.model.cases import Array, Case, DType
from rankproof.model.sweep import Library

ONE_GPU_PER_RANK = (
    "NCCL needs one GPU per rank: start no more ranks on a host than it has GPUs, "
    "and in your own program call torch.cuda.set_device(local_rank) first"
)


class LibraryError(RankproofError):
    """An exception that came out of the library under test."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {first_line(cause)}")
        self.cause = cause


class DeviceError(RankproofError):
    """The device that holds the buffers is full or has failed, which says nothing about the collectives."""


class _InLibrary:
    """`with in_library:` goes round the library's own calls, and round none of our code."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, RankproofError):
            raise LibraryError(error) from error


in_library = _InLibrary()


def library_exception(error: Exception) -> Exception | None:
    """The library's own exception, given what a call into a back end raised. None if it arose in rankproof's code.

    A back end from outside rankproof needs no `in_library`: nothing that it raises has passed through our code.
    """
    if isinstance(error, LibraryError):
        return error.cause
    _, *beneath_caller = (frame for frame, _ in walk_tb(error.__traceback__))
    ours = any(frame.f_globals.get("__name__", "").startswith("rankproof.") for frame in beneath_caller)
    return None if ours or isinstance(error, RankproofError) else error


@dataclass(slots=True)
class View:
    """Where one buffer's elements lie in an arena. The logical order is row-major over `shape`."""

    arena: Any
    """A flat array of bytes: numpy on the host, or the framework's own on a device."""
    at: int
    """The first element's offset in bytes."""
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if not self.count:
            return 0
        return (1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))) * self.dtype.size

    def numpy(self) -> Array:
        strides = tuple(step * self.dtype.size for step in self.strides)
        return np.ndarray(self.shape, self.dtype.numpy, self.arena, self.at, strides)


@dataclass(slots=True)
class Request:
    """One rank's side of one call. A buffer is None where the op gives this rank none."""

    case: Case
    source: View | None
    target: View | None
    send_counts: Sequence[int]
    """For ops that cut their input into one piece a rank, the elements of each piece."""
    receive_counts: Sequence[int]
    """For ops that join one piece a rank into their output, the elements of each piece."""


class Mailbox(Protocol):
    """Small messages between ranks by a way other than the calls under test. Any thread may use it."""

    def put(self, to: int, topic: str, message: bytes) -> None:
        """Leave a message without waiting for its reader."""

    def take(self, topic: str) -> bytes | None:
        """A message left for this rank, or None if there is none yet."""


class Capabilities(Protocol):
    """What a planner may ask of a back end."""

    @property
    def size(self) -> int: ...

    def apis(self, op: str) -> tuple[str, ...]:
        """The values of `Case.api` for this op, "plain" first."""

    def modes(self, op: str) -> tuple[str, ...]:
        """The values of `Case.mode` for this op, "blocking" first."""

    def why_unsupported(self, case: Case) -> str | None:
        """Why the library cannot make this call, or None if it should be tried. The same on every rank."""


class Backend(Capabilities, Protocol):
    """One rank's membership of a process group."""

    @property
    def rank(self) -> int: ...

    @property
    def device(self) -> str:
        """Where the buffers must lie: "host" for numpy's, else a torch device."""

    @property
    def libraries(self) -> tuple[Library, ...]:
        """The one that carries the data comes first."""

    @property
    def facts(self) -> Mapping[str, str]:
        """What else the roster should hold about this rank. Two ranks of a host may not have the same "gpu"."""

    @property
    def errors(self) -> tuple[type[Exception], ...]:
        """The exceptions by which the library reports a failure. Any other means that we called it wrongly."""

    @property
    def connects_lazily(self) -> bool:
        """Whether the first call of an op on a group sets up connections, which may take minutes."""

    def works_in_place(self, case: Case) -> bool:
        """Whether this call's input and output are one buffer."""

    def enter_group(self, group: tuple[int, ...]) -> None:
        """Make a subgroup ready. Every rank calls this, members or not, in the same order."""

    def release_groups(self) -> None:
        """Free the subgroups, where the library can. Every rank calls this at the same point."""

    def bind(self, requests: Sequence[Request]) -> AbstractContextManager[Callable[[], None]]:
        """A function that makes the library's call for each request and returns when the results are in place."""

    def is_refusal(self, case: Case, error: Exception) -> bool:
        """Whether this error is the library declining a kind of call."""

    def still_runs(self, case: Case) -> bool:
        """Whether later calls will run, now that this one has raised. Every rank of its group asks at once."""

    def mailbox(self) -> Mailbox | None:
        """A side channel between the ranks, if the library has one."""

    def close(self) -> None: ...

    def abort(self, status: int) -> NoReturn:
        """End this process now, from any thread, although a call may be stuck."""


def check_result(library: str, count: int, right_count: int, dtype: object, right_dtype: object) -> None:
    """For a library that allocates its own outputs: one of the wrong size or type is its failure."""
    if count != right_count or dtype != right_dtype:
        raise LibraryError(RuntimeError(f"{library} returned {count} x {dtype}, not {right_count} x {right_dtype}"))


def neighbours(case: Case, place: int, size: int) -> tuple[int, int]:
    """In send_recv, the places that this one sends to and receives from."""
    return (place + case.root + 1) % size, (place - case.root - 1) % size


def sends_first(place: int, to: int) -> bool:
    """Blocking sends round a ring deadlock unless the rank at which the ring wraps receives first."""
    return place < to
