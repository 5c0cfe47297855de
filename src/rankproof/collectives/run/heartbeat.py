"""Where a rank is, kept in a small block of memory that a watchdog thread or the launching process can read."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from mmap import mmap

import msgspec

from rankproof.collectives.evidence import Trial
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB

PULSE_BYTES = 64 * KIB
_HEADER = struct.Struct("qqdiiq")
_ERROR_AT, _TRIAL_AT = _HEADER.size, 2 * KIB
# A call gets more time than the timeout for its size, at a rate that even a crowded machine keeps up.
_SLOWEST_BYTES_A_SECOND = 16 * MIB


class Phase(IntEnum):
    STARTING = 0
    CALLING = 1
    CHECKING = 2
    EXCHANGING = 3
    DONE = 4
    CONNECTING = 5
    """Inside the library's start-up, or a first call in which it may set up connections."""
    RECOVERING = 6
    """Finding out whether the library still works, after it refused a call."""


@dataclass(frozen=True)
class RankState:
    phase: Phase
    step: int
    """Counts calls and exchanges in the same way on every rank."""
    trial: Trial | None
    serial: int
    error: str | None
    allowance: float = 0.0
    """Seconds beyond the timeout that the current call may take."""

    @property
    def in_call(self) -> bool:
        return self.trial is not None and self.phase in (Phase.CALLING, Phase.CONNECTING)


class Heartbeat:
    def __init__(self, memory: mmap | bytearray) -> None:
        self._memory = memory
        self._words = memoryview(memory).cast("q")

    def begin(self, trial: Trial, step: int, world: int, extra_seconds: float = 0.0) -> None:
        """`step` is that of the trial's first call. Its calls may take `extra_seconds` more than their size allows."""
        encoded = msgspec.json.encode(trial)[: PULSE_BYTES - _TRIAL_AT]
        case = trial.case
        moved = max(buffer_counts(case, case.group_size(world))) * case.itemsize * case.depth
        self._memory[_TRIAL_AT : _TRIAL_AT + len(encoded)] = encoded
        allowance = moved / _SLOWEST_BYTES_A_SECOND + extra_seconds
        struct.pack_into("qdii", self._memory, 8, step, allowance, len(encoded), 0)

    def mark(self, step: int, phase: Phase) -> None:
        self._words[0] = step << 3 | phase

    def mark_error(self, message: str) -> None:
        encoded = message.encode(errors="replace")[: _TRIAL_AT - _ERROR_AT]
        self._memory[_ERROR_AT : _ERROR_AT + len(encoded)] = encoded
        struct.pack_into("=iq", self._memory, _HEADER.size - 12, len(encoded), self.beat >> 3)

    @property
    def beat(self) -> int:
        """Changes whenever the rank moves on."""
        return self._words[0]

    @property
    def phase(self) -> Phase:
        return Phase(self.beat & 7)

    def read(self) -> RankState:
        beat, first_step, allowance, trial_length, error_length, error_step = _HEADER.unpack_from(self._memory)
        try:
            trial = msgspec.json.decode(self._memory[_TRIAL_AT : _TRIAL_AT + trial_length], type=Trial)
        except msgspec.DecodeError:
            trial = None  # None has begun, or the rank was cut off while writing it.
        error = bytes(self._memory[_ERROR_AT : _ERROR_AT + error_length]).decode(errors="replace")
        step = error_step if error else beat >> 3
        serial = trial.serial + max(0, min(step - first_step, trial.calls - 1)) * trial.case.depth if trial else 0
        return RankState(Phase(beat & 7), step, trial, serial, error or None, allowance)
