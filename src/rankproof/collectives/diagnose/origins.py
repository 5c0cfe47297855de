"""Where wrong data may have come from: the buffers of this call and of earlier ones, and a search in them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload, Tables, tables_for
from rankproof.collectives.payload.stream import Segment
from rankproof.model.cases import Array
from rankproof.model.meaning import has_input, has_output

_RECENT_TRIALS, _CALLS_PER_TRIAL, _SAME_SIZE_TRIALS, _FIRST_TRIALS = 12, 24, 12, 3
_DISTANT_TRIALS, _DISTANT_TABLES, _CALLS_PER_DISTANT_TRIAL = 400, 16, 4
_CALLS_AHEAD = 3
# A needle is some bytes of the wrong data. If those at its start straddle two windows, those this far in do not.
_SKIP = 16
_NEEDLES = ((0, (4, 8, 16, 64)), (_SKIP, (16, 48)))
_LONGEST_NEEDLE = 64
# Runs shorter than this occur in any table by chance.
_SURE_RUN = 8
# A run may seem this much longer than its window, where the bytes after it agree by chance.
_SLACK = 16
_MOST_HITS = 4
_LONGEST_RUN = 1 << 17
# With more blocks than this, numpy finds the ones that matter faster than a loop does.
_FEW_BLOCKS = 8


@dataclass(frozen=True)
class SourceCall:
    """A call whose data may have ended up in the wrong output, `ago` calls away from it."""

    payload: Payload
    serial: int
    ago: int

    def as_trial(self) -> Trial:
        return Trial(self.payload.case, 1, self.payload.seed, self.serial)


@dataclass(frozen=True)
class Origin:
    """One call's bytes, laid end to end."""

    call: SourceCall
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


def calls_to_search(context: DiagnosisContext) -> list[SourceCall]:
    """This call, the last few dozen, and older ones of the same size or op, as allocators recycle buffers by size."""
    case = context.case
    newest = list(reversed(context.history))
    alike = (trial for trial in newest if trial.case.size == case.size or trial.case.count == case.count)
    same_op = [trial for trial in newest if trial.case.op == case.op]
    chosen = (
        *newest[:_RECENT_TRIALS],
        *islice(alike, _SAME_SIZE_TRIALS),
        *same_op[:_RECENT_TRIALS],
        *same_op[-_FIRST_TRIALS:],
    )
    return _calls_of(context, (*chosen, *context.suspects), _CALLS_PER_TRIAL)


def distant_calls(context: DiagnosisContext, start: int) -> list[SourceCall]:
    """Calls up to hundreds of trials back, if their table holds the data at `start`. Most of the time none does."""
    newest = list(reversed(context.history))
    same_op = (trial for trial in newest if trial.case.op == context.case.op)
    by_tables: dict[Tables, list[Trial]] = {}
    for trial in (*newest[:_DISTANT_TRIALS], *islice(same_op, _DISTANT_TRIALS)):
        case = trial.case
        tables = tables_for(trial.seed, case.dtype, case.reduce, case.values, case.group_size(context.world))
        by_tables.setdefault(tables, []).append(trial)
    data = context.diff.observed[start:]
    needles = [data[skip : skip + _SURE_RUN].tobytes() for skip in (0, _SKIP) if skip + _SURE_RUN <= len(data)]
    holding = [
        tables for tables in list(by_tables)[:_DISTANT_TABLES] if any(needle in tables.of(None) for needle in needles)
    ]
    trials = [trial for tables in holding for trial in by_tables[tables]]
    return _calls_of(context, trials, _CALLS_PER_DISTANT_TRIAL) if trials else []


def _calls_of(context: DiagnosisContext, trials: Iterable[Trial], most_per_trial: int) -> list[SourceCall]:
    now = context.wrong_call.serial
    calls = {(context.payload.seed, now): SourceCall(context.payload, now, 0)}
    for trial in dict.fromkeys(trials):
        case, end = trial.case, trial.serial + trial.calls * trial.case.depth
        payloads = {own: Payload(own, trial.seed, context.world) for own in (case, case.swapped())}
        if trial.serial <= now < end:
            # A faster rank may be some calls ahead, and an input is overwritten even after the trial's last call.
            end = min(end + 1 if case.overwrites_input else end, now + 1 + _CALLS_AHEAD)
        serials = range(trial.serial, end)
        for serial in (*serials[-most_per_trial:], *serials[:1]):
            calls.setdefault(
                (trial.seed, serial), SourceCall(payloads[case.call_at(serial)], serial, abs(now - serial))
            )
    return sorted(calls.values(), key=lambda call: call.ago)


def outputs_of(call: SourceCall, world_rank: int) -> Iterator[Origin]:
    """The right output of a call on this rank. For a reduction it is the whole result, of which it may hold a piece."""
    payload, case = call.payload, call.payload.case
    place = case.place_of(world_rank)
    if case.reduce is not None:
        yield Origin(call, [replace(payload.input(call.serial, 0), table=payload.tables.of(None))], None)
    elif place is not None and has_output(case, place):
        yield Origin(call, payload.output(call.serial, place), None)


def inputs_of(call: SourceCall, ranks: range) -> Iterator[Origin]:
    """The inputs that these places gave to a call."""
    payload = call.payload
    return (Origin(call, [payload.input(call.serial, rank)], rank) for rank in ranks if has_input(payload.case, rank))


def find_in(table: bytes, data: Array) -> list[Hit]:
    """Where in a table the start of `data` occurs, or else a later part of it."""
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
            if skip == 0 and len(data) > _SKIP + _LONGEST_NEEDLE and max(hit.length for hit in hits) < _SURE_RUN:
                later = find_in(table, data[_SKIP : _SKIP + _LONGEST_NEEDLE])
                hits += [_follow(table, data, _SKIP + hit.skip, hit.position) for hit in later]
            return hits
    return []


def _follow(table: bytes, data: Array, skip: int, position: int) -> Hit:
    """Extend a hit for as long as the data and the table agree."""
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
        if last - first > _FEW_BLOCKS:
            every = np.arange(first, last)
            into = hit.position - (windows.first + every * windows.step) % windows.period
            blocks = every[(into >= 0) & (into < windows.block)]
        for block in map(int, blocks):
            inside = hit.position - (windows.first + block * windows.step) % windows.period
            offset = block * windows.block + inside
            room = min(windows.block - inside, stop - offset)
            if 0 <= inside < windows.block and segment.start <= offset < stop and room >= hit.length - _SLACK:
                yield at + offset - segment.start, 0 <= hit.length - room <= _SLACK
        at += segment.length
