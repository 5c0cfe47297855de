"""Where a rank is, in a block of memory that a watchdog thread or a supervisor reads, and how long it may stay."""

import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from mmap import mmap
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from rankproof.units import KIB

Task = TypeVar("Task")

_BYTES = 64 * KIB
# The step and phase; the task's first step, allowance and length; the error's length and step.
_HEADER = struct.Struct("=qqdiiq")
_TASK_FIELDS, _TASK_FIELDS_AT = struct.Struct("=qdii"), 8
_ERROR_FIELDS, _ERROR_FIELDS_AT = struct.Struct("=iq"), 28
_TICK_AT, _ERROR_AT, _TASK_AT = _HEADER.size, _HEADER.size + 1, 2 * KIB
_PHASE_BITS = 3

TICK_VALUES = 256
"""A tick is one byte, so that a single store writes it."""
OWN_WORK_SECONDS = 60.0
"""The timeout is for the library's calls. Importing, planning and diagnosing may take longer on a busy machine."""
# After an error on one rank the others can only be stuck, so the full timeout need not pass.
_PATIENCE_AFTER_ERROR = 3.0
# NCCL has been reported to take 2.5 minutes over its first call, at thousands of GPUs (NVIDIA/nccl #1156).
_SECONDS_TO_CONNECT = 300.0
# Room for the largest call's allowance, and for the watchdog's roll call and report.
_LIBRARY_MARGIN = 1800.0
_TIMEOUTS_TO_JOIN = 4


class Phase(IntEnum):
    """What a rank is doing, which decides how long it may take."""

    STARTING = 0
    CALLING = 1
    WORKING = 2
    """In our own code: importing, planning, checking or diagnosing."""
    EXCHANGING = 3
    DONE = 4
    CONNECTING = 5
    """Inside the library's start-up, or a first call in which it may set up connections."""
    RECOVERING = 6
    """Finding out whether the library still works, after a call has raised."""


@dataclass(frozen=True)
class RankState(Generic[Task]):
    """One reading of a rank's heartbeat."""

    phase: Phase
    step: int
    """Counts calls and exchanges in the same way on every rank."""
    task: Task | None
    """What the rank began last."""
    calls_made: int = 0
    """Steps since the task began."""
    error: str | None = None
    allowance: float = 0.0
    """Seconds beyond the timeout that the current call may take."""

    @property
    def in_call(self) -> bool:
        return self.task is not None and self.phase in (Phase.CALLING, Phase.CONNECTING)


class Heartbeat(Generic[Task]):
    """The rank writes it, at the cost of one store per call. With a `path`, another process can open the same one."""

    def __init__(self, task_type: type[Task], path: Path | None = None) -> None:
        self._task_type = task_type
        self._memory: mmap | bytearray = bytearray(_BYTES)
        if path is not None:
            if not path.exists():
                path.write_bytes(self._memory)  # Not a sparse file: on a full disk, touching that raises SIGBUS.
            with path.open("r+b") as file:
                self._memory = mmap(file.fileno(), _BYTES)
        self._words = memoryview(self._memory).cast("q")

    def begin(self, task: Task, step: int, allowance: float) -> None:
        """`step` is that of the task's first call. Each of its calls may take `allowance` seconds more than usual."""
        encoded = msgspec.json.encode(task)[: _BYTES - _TASK_AT]
        self._memory[_TASK_AT : _TASK_AT + len(encoded)] = encoded
        _TASK_FIELDS.pack_into(self._memory, _TASK_FIELDS_AT, step, allowance, len(encoded), 0)

    def mark(self, step: int, phase: Phase) -> None:
        self._words[0] = step << _PHASE_BITS | phase

    def ticker(self, number: int) -> Callable[[], None]:
        """A function that shows progress within a step, in one store. `number` is below `TICK_VALUES`."""
        return partial(self._memory.__setitem__, _TICK_AT, number)

    def mark_error(self, message: str) -> None:
        encoded = message.encode(errors="replace")[: _TASK_AT - _ERROR_AT]
        self._memory[_ERROR_AT : _ERROR_AT + len(encoded)] = encoded
        _ERROR_FIELDS.pack_into(self._memory, _ERROR_FIELDS_AT, len(encoded), self.step)

    @property
    def beat(self) -> int:
        """A number that changes whenever the rank moves on."""
        return self._words[0] << 8 | self._memory[_TICK_AT]

    @property
    def step(self) -> int:
        return self._words[0] >> _PHASE_BITS

    @property
    def phase(self) -> Phase:
        return Phase(self._words[0] % (1 << _PHASE_BITS))

    def read(self) -> RankState[Task]:
        beat, first_step, allowance, task_length, error_length, error_step = _HEADER.unpack_from(self._memory)
        try:
            task = msgspec.json.decode(self._memory[_TASK_AT : _TASK_AT + task_length], type=self._task_type)
        except msgspec.DecodeError:
            task = None  # None has begun, or the rank was cut off while writing it.
        error = bytes(self._memory[_ERROR_AT : _ERROR_AT + error_length]).decode(errors="replace")
        step, phase = divmod(beat, 1 << _PHASE_BITS)
        if error:
            step = error_step
        return RankState(Phase(phase), step, task, max(0, step - first_step), error or None, allowance)


@dataclass(frozen=True)
class Timeouts:
    """How many seconds a rank may spend without moving on."""

    call: float
    join: float
    """For the other ranks to arrive."""
    connect: float
    """On top of `call`, for a first call in which the library sets up connections."""

    @classmethod
    def of(cls, timeout: float, start_timeout: float | None) -> "Timeouts":
        """From the values of --timeout and --start-timeout."""
        join = start_timeout or max(OWN_WORK_SECONDS, _TIMEOUTS_TO_JOIN * timeout)
        return cls(timeout, join, start_timeout or _SECONDS_TO_CONNECT)

    @property
    def library(self) -> float:
        """The limit for the library's own waits: so long that our watchdog, which names the case, fires first."""
        return self.call + self.join + self.connect + _LIBRARY_MARGIN

    def patience(self, ranks: Collection[RankState[Any]]) -> float:
        """How many seconds without progress on any of these ranks make a hang."""
        erred = any(state.error for state in ranks)
        longest = max((self._limit(state, erred) for state in ranks), default=self.call)
        return longest + max((state.allowance for state in ranks), default=0)

    def _limit(self, state: RankState[Any], erred: bool) -> float:
        if state.phase == Phase.WORKING:
            return max(self.call, OWN_WORK_SECONDS)
        if state.phase == Phase.RECOVERING:
            return self.call + self.connect  # The probe may be the group's first call to reach the library.
        if state.step == 0 and state.phase != Phase.DONE:
            return self.join
        if erred:
            return min(self.call, _PATIENCE_AFTER_ERROR)
        return self.call + self.connect if state.phase == Phase.CONNECTING else self.call
