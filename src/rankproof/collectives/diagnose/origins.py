"""The data that was about in this call and in earlier ones, and where in it a run of bytes occurs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload, Tables, tables_for
from rankproof.collectives.payload.stream import Segment
from rankproof.model.cases import Array
from rankproof.model.meaning import has_input, has_output

_RECENT_TRIALS, _CALLS_A_TRIAL, _SAME_SIZE_TRIALS = 12, 24, 12
_DISTANT_TRIALS, _DISTANT_TABLES = 400, 16
_NEEDLES = ((0, (4, 8, 16, 64)), (16, (16, 48)))
_MOST_HITS = 4
_LONGEST_RUN = 1 << 17


@dataclass(frozen=True)
class Call:
    payload: Payload
    serial: int
    ago: int

    def as_trial(self) -> Trial:
        return Trial(self.payload.case, 1, self.payload.seed, self.serial)


@dataclass(frozen=True)
class Origin:
    """One call's bytes, laid end to end."""

    call: Call
    segments: list[Segment]
    rank: int | None
    """The place in the group whose input it is. None for an output: this rank's, or a reduction's whole result."""

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)


@dataclass(frozen=True)
class Hit:
    """The bytes `skip` into a run lie at `position` of a table, and follow it for `length` bytes."""

    skip: int
    position: int
    length: int


def calls_to_search(inquiry: Inquiry) -> list[Call]:
    """This call, the last few dozen, and older ones of the same size or op: allocators recycle buffers by size."""
    case = inquiry.case
    newest = list(reversed(inquiry.history))
    alike = (trial for trial in newest if trial.case.size == case.size or trial.case.count == case.count)
    same_op = [trial for trial in newest if trial.case.op == case.op]
    chosen = (*newest[:_RECENT_TRIALS], *islice(alike, _SAME_SIZE_TRIALS), *same_op[:_RECENT_TRIALS], *same_op[-3:])
    return _calls_of(inquiry, (*chosen, *inquiry.suspects), _CALLS_A_TRIAL)


def distant_calls(inquiry: Inquiry, data: Array) -> list[Call]:
    """Hundreds of trials back. Only those whose table holds the data at all, since most of the time none does."""
    newest = list(reversed(inquiry.history))
    same_op = (trial for trial in newest if trial.case.op == inquiry.case.op)
    by_tables: dict[Tables, list[Trial]] = {}
    for trial in (*newest[:_DISTANT_TRIALS], *islice(same_op, _DISTANT_TRIALS)):
        case = trial.case
        tables = tables_for(trial.seed, case.dtype, case.reduce, case.values, case.group_size(inquiry.world))
        by_tables.setdefault(tables, []).append(trial)
    needles = [data[skip : skip + 8].tobytes() for skip in (0, 16) if skip + 8 <= len(data)]
    holding = [each for each in list(by_tables)[:_DISTANT_TABLES] if any(needle in each.of(None) for needle in needles)]
    return _calls_of(inquiry, [trial for tables in holding for trial in by_tables[tables]], 4) if holding else []


def _calls_of(inquiry: Inquiry, trials: Iterable[Trial], most_a_trial: int) -> list[Call]:
    now = inquiry.wrong_call.serial
    calls = {(inquiry.payload.seed, now): Call(inquiry.payload, now, 0)}
    for trial in dict.fromkeys(trials):
        payload, end = Payload(trial.case, trial.seed, inquiry.world), trial.serial + trial.calls * trial.case.depth
        # Calls in flight together may mix, so the later ones of this round count too.
        serials = range(trial.serial, min(end, now + trial.case.depth) if trial.serial <= now else end)
        for serial in (*serials[-most_a_trial:], *serials[:1]):
            calls.setdefault((trial.seed, serial), Call(payload, serial, abs(now - serial)))
    return sorted(calls.values(), key=lambda call: call.ago)


def outputs_of(call: Call, world_rank: int) -> Iterator[Origin]:
    payload, case = call.payload, call.payload.case
    place = case.place_of(world_rank)
    if case.reduce is not None:
        yield Origin(call, [replace(payload.input(call.serial, 0), table=payload.tables.of(None))], None)
    elif place is not None and has_output(case, place):
        yield Origin(call, payload.output(call.serial, place), None)


def inputs_of(call: Call, ranks: range) -> Iterator[Origin]:
    payload = call.payload
    return (Origin(call, [payload.input(call.serial, rank)], rank) for rank in ranks if has_input(payload.case, rank))


def find_in(table: bytes, data: Array) -> list[Hit]:
    """Where the start of `data` occurs. If it does not, it may straddle two windows, so a later part is tried."""
    for skip, lengths in _NEEDLES:
        positions: list[int] = []
        # Short needles first: most searches fail, and then no longer one can succeed.
        for length in (length for length in lengths if skip + length <= len(data)):
            needle, found = data[skip : skip + length].tobytes(), [positions[0] - 1 if positions else -1]
            while len(found) <= _MOST_HITS and (position := table.find(needle, found[-1] + 1)) >= 0:
                found.append(position)
            positions = found[1:] or positions
            if len(found) <= _MOST_HITS:
                break
        if hits := [_follow(table, data, skip, position) for position in positions]:
            # A few bytes that occur by chance must not hide the real run further on.
            later = (
                find_in(table, data[16:80]) if skip == 0 and len(data) > 80 and max(h.length for h in hits) < 8 else []
            )
            return hits + [_follow(table, data, 16 + hit.skip, hit.position) for hit in later]
    return []


def _follow(table: bytes, data: Array, skip: int, position: int) -> Hit:
    theirs = np.frombuffer(table, np.uint8)[position : position + min(len(data) - skip, _LONGEST_RUN)]
    differs = theirs != data[skip : skip + len(theirs)]
    return Hit(skip, position, int(differs.argmax()) if differs.any() else len(theirs))


def offsets_of(origin: Origin, hit: Hit) -> Iterator[tuple[int, bool]]:
    """The origin's offsets that show the hit's position, and for each whether its window ends just where the run does.

    A table position shows in many windows of a long buffer. The end of the run tells them apart if the run is long.
    """
    at = 0
    for segment in origin.segments:
        windows, stop = segment.windows, segment.start + segment.length
        first, last = segment.start // windows.block, -(-stop // windows.block)
        blocks: Array | range = range(first, last)
        if last - first > 8:
            every = np.arange(first, last)
            into = hit.position - (windows.first + every * windows.step) % windows.period
            blocks = every[(into >= 0) & (into < windows.block)]
        for block in map(int, blocks):
            inside = hit.position - (windows.first + block * windows.step) % windows.period
            offset = block * windows.block + inside
            room = min(windows.block - inside, stop - offset)
            # A few bytes more may agree by chance.
            if 0 <= inside < windows.block and segment.start <= offset < stop and room >= hit.length - 16:
                yield at + offset - segment.start, 0 <= hit.length - room <= 16
        at += segment.length
