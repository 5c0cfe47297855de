"""What a back end does once it is connected: the calls that it is asked for, and how it makes them."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from traceback import walk_tb
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from rankproof.comm.mailbox import Mailbox
from rankproof.errors import RankproofError, first_line
from rankproof.jobs.launchers import local_size
from rankproof.jobs.memory import available_memory
from rankproof.model.cases import (
    DENSE_LAYOUTS,
    DTYPES,
    FLAT_LAYOUTS,
    ONE_WAY_API,
    PIECED_OPS,
    ROOTED_OPS,
    Array,
    Case,
    DType,
)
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


def as_library_error(error: Exception) -> Exception:
    """What to raise for an exception from a loop of calls. One frame further up, each has passed through our code."""
    cause = library_exception(error)
    return error if cause is None else LibraryError(cause)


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


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Steps:
    """One call in three steps. A burst loads all its calls, then makes them all, and then stores them all."""

    call: Callable[[], object]
    """The library's call alone. It does not wait for a device, and the input may be overwritten straight after."""
    load: Callable[[], object] = _nothing
    """Gives the input to a library that has arrays of its own."""
    store: Callable[[], object] = _nothing
    """Takes the result back from it."""


@dataclass(frozen=True)
class Repeatable:
    """One call that is ready to be made any number of times, for timing. Its results are not looked at."""

    call: Callable[[], object]
    wait: Callable[[], object] = _nothing
    """Returns when all the calls so far are done, if the back end `queues_calls`."""


class Capabilities(Protocol):
    """Which calls a back end can make. A subclass that overrides nothing has every plain, blocking call."""

    if TYPE_CHECKING:

        @property
        def size(self) -> int: ...

    def apis(self, op: str) -> tuple[str, ...]:
        """The values of `Case.api` for this op, "plain" first."""
        return ("plain",)

    def modes(self, op: str) -> tuple[str, ...]:
        """The values of `Case.mode` for this op, "blocking" first."""
        return ("blocking",)

    def why_unsupported(self, case: Case) -> str | None:
        """Why the library cannot make this call, or None if it should be tried. The same on every rank."""
        return why_malformed(case, self)


class Backend(Capabilities):
    """One rank's membership of a process group. A subclass sets `rank`, `size` and `libraries`, and has `bind`."""

    rank: int
    size: int
    libraries: tuple[Library, ...]
    """The one that carries the data comes first."""
    device = "host"
    """Where the buffers must lie: "host" for numpy's, else a torch device."""
    facts: Mapping[str, str] = MappingProxyType({})
    """What else the roster should hold about this rank. Two ranks of a host may not have the same "gpu"."""
    errors: tuple[type[Exception], ...] = (RuntimeError, OSError)
    """The exceptions by which the library reports a failure. Any other means that we called it wrongly."""
    connects_lazily = False
    """Whether the first call of an op on a group sets up connections, which may take minutes."""
    refuses_sizes = False
    """Whether it may decline a call at one size that it has made at another."""
    has_immutable_arrays = False
    """Whether a result stays as it is through later calls, so that a burst can leave copying it until the end."""
    abort_ends_all = False
    """Whether `abort` ends the other ranks too."""

    @abstractmethod
    def bind(self, requests: Sequence[Request]) -> AbstractContextManager[Callable[[], None]]:
        """A function that makes the library's call for each request and returns when the results are in place."""

    def bind_steps(self, request: Request) -> AbstractContextManager[Steps]:
        """`bind`, for a blocking call in a burst. Override it if `bind` does more than make the library's call."""
        return _as_steps(self.bind([request]))

    def bind_repeatable(self, request: Request) -> AbstractContextManager[Repeatable]:
        """`bind`, for timing. Override it if `Steps.call` costs more than the library's call, or can run only once."""
        return _as_repeatable(self.bind_steps(request), self.wait_for_device)

    def repeatable(self, function: Callable[[Any], Any], view: View) -> Repeatable:
        """A function of the framework's own array, ready to be timed on this input."""
        return Repeatable(partial(function, self.to_array(view)), self.wait_for_device)

    @property
    def queues_calls(self) -> bool:
        """Whether a call returns as soon as a device has it in its queue."""
        return self.device not in ("host", "cpu")

    def fastest_form(self, case: Case) -> Case:
        """A plain case, as a program that cares for speed would make the call."""
        return case

    def bind_barrier(self, group: tuple[int, ...] | None) -> AbstractContextManager[Callable[[], None]]:
        """A function that returns on all of a group at about the same time. By default, the smallest of calls."""
        case = Case("all_reduce", "int32", 1, "sum", group=group)
        if self.why_unsupported(case):
            case = Case("all_gather" if group is None else "send_recv", "int32", 1, group=group)
        pieces = [1] * self.size if case.op == "all_gather" else []
        source, target = (
            View(self.to_device(np.zeros(count * case.itemsize, np.uint8)), 0, DTYPES[case.dtype], (count,), (1,))
            for count in (1, len(pieces) or 1)
        )
        return self.bind([Request(case, source, source if self.works_in_place(case) else target, (), pieces)])

    def keeps_input(self, case: Case) -> bool:
        """Whether this call must leave its input as it was, when that is a buffer of its own."""
        return True

    def works_in_place(self, case: Case) -> bool:
        """Whether this call's input and output are one buffer."""
        return case.in_place

    def has_one_buffer(self, case: Case) -> bool:
        """Whether no rank has both an input and an output of its own, so that there is no in-place form to time."""
        return case.op == "broadcast" or self.works_in_place(case)

    def enter_group(self, group: tuple[int, ...]) -> None:
        """Make a subgroup ready. Every rank calls this, members or not, in the same order."""

    def release_groups(self) -> None:
        """Free the subgroups, where the library can. Every rank calls this at the same point."""

    def is_refusal(self, case: Case, error: Exception) -> bool:
        """Whether this exception of the library's declines a kind of call."""
        return isinstance(error, NotImplementedError)

    def still_runs(self, case: Case) -> bool:
        """Whether later calls will run, now that this one has raised. Every rank of its group asks at once."""
        return True

    def to_device(self, data: Array) -> Any:
        """These bytes as an arena of `device`."""
        return data

    def to_host(self, arena: Any) -> Array:
        return np.asarray(arena)

    def to_array(self, view: View) -> Any:
        """A flat, dense view as the framework's own array, for a user's function. It shares the memory if it can."""
        return view.numpy()

    def hold(self, result: Any) -> Any:
        """An immutable result of a user's function, to be received later. A lazy framework must compute it now."""
        return result

    def receiver(self, view: View) -> Callable[[Any], None]:
        """A function that copies a user's result into the view. Of a mutable array, without waiting for a device.

        It raises `LibraryError` for anything but the framework's own array, of the view's size and type.
        """
        target = view.numpy()

        def receive(result: Any) -> None:
            check_array(result, np.ndarray, "numpy array")
            check_result("the function", result.size, target.size, result.dtype, target.dtype)
            target[:] = result.reshape(-1)

        return receive

    def free_memory(self) -> int:
        """This rank's share of the free memory in which its buffers lie."""
        return available_memory() // (local_size() or self.size)

    def wait_for_device(self) -> None:
        """Return when all that has been queued on the device is done."""

    def make_progress(self) -> None:
        """Called while this rank waits outside the library, which may still hold messages that its peers need."""

    def mailbox(self) -> Mailbox | None:
        """A side channel between the ranks, if there is one. Every rank calls this at the same point."""
        return None

    def close(self) -> None:
        """Leave the group, if it is ours, and free what we added to it."""

    def abort(self, status: int) -> NoReturn:
        """End this process now, from any thread, although a call may be stuck."""
        os._exit(status)


@contextmanager
def _as_steps(binding: AbstractContextManager[Callable[[], None]]) -> Iterator[Steps]:
    with binding as call:
        yield Steps(call)


@contextmanager
def _as_repeatable(binding: AbstractContextManager[Steps], wait: Callable[[], None]) -> Iterator[Repeatable]:
    with binding as steps:
        steps.load()
        yield Repeatable(steps.call, wait)


def check_result(library: str, count: int, right_count: int, dtype: object, right_dtype: object) -> None:
    """For a library that allocates its own outputs: one of the wrong size or type is its failure."""
    if count != right_count or dtype != right_dtype:
        raise LibraryError(RuntimeError(f"{library} returned {count} x {dtype}, not {right_count} x {right_dtype}"))


def check_array(result: object, array_type: type, noun: str) -> None:
    """Raise `LibraryError` unless what a user's function returned is an array of the framework's."""
    if not isinstance(result, array_type):
        what = "None" if result is None else f"a {type(result).__name__}"
        raise LibraryError(TypeError(f"the function returned {what}, not its output as a {noun}"))


def sends_first(place: int, to: int) -> bool:
    """Blocking sends round a ring deadlock unless the rank at which the ring wraps receives first."""
    return place < to


def as_exchange(case: Case) -> Case:
    """For a one-way message, the send_recv that it is half of, and needs the same of a library. Else the case."""
    is_message = case.api == ONE_WAY_API and case.op == "broadcast" and len(case.group or ()) == 2
    return replace(case, op="send_recv", api="plain", root=0) if is_message else case


def why_malformed(case: Case, capabilities: Capabilities, *, has_output: bool = True) -> str | None:
    """Why this combination of a case's fields means nothing, whatever the library. None if it means something.

    `has_output` says whether the caller gives this call an output buffer, apart from its input.
    """
    if case.api not in capabilities.apis(case.op):
        return f"{case.op} has no {case.api} form"
    if case.mode not in capabilities.modes(case.op):
        return f"{case.op} has no {case.mode} mode"
    if case.group is not None and max(case.group) >= capabilities.size:
        return f"there is no rank {max(case.group)}"
    size = case.group_size(capabilities.size)
    if case.root >= (size if case.op in ROOTED_OPS else max(1, size - 1) if case.op == "send_recv" else 1):
        return "the root is outside the group"
    if case.values not in DTYPES[case.dtype].value_sets(case.reduce):
        return f"{case.values} values mean nothing here"
    if case.uneven and not (case.op in PIECED_OPS and case.layouts <= FLAT_LAYOUTS):
        return "only pieces of one dimension can be uneven"
    if case.in_place and case.op == "broadcast":
        return "a broadcast has one buffer anyway"
    if case.pace != "steady" and not (case.mode == "blocking" and case.layouts <= DENSE_LAYOUTS):
        return "only blocking calls on dense buffers have a pace"
    if not has_output and case.output_layout != "contiguous":
        return "this call takes no output buffer"
    return None
