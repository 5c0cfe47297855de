"""Hypotheses that the wrong bytes are a copy: of data from another place or call, whole or as one share of a sum."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import log2

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext, name_span
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.diagnose.origins import Hit, Origin, SourceCall, find_in, inputs_of, offsets_of, outputs_of
from rankproof.collectives.payload.stream import Segment, read_joined
from rankproof.model.cases import Array
from rankproof.model.meaning import flows, fold
from rankproof.model.sweep import Particulars
from rankproof.units import KIB, name_ranks, plural

_LOOK_AHEAD = 128 * KIB
_TRIED = 6
# Each rank's input to a reduction has a table of its own, which takes time to build.
_MOST_INPUT_TABLES = 16
_MOST_RANKS_IN_A_SUM = 64
_MOST_INPUTS = 8192
# Up to this many ranks, partial sums and other ranks' buffers are searched too, in the latest calls.
_FEW_RANKS, _LATEST_RELATED, _LATEST_CALLS = 8, 4, 16
# Fewer wrong bytes than this cannot be searched for. They are compared with this many buffers of the last calls.
_SHORTEST_SEARCHABLE, _NEAR_ORIGINS, _NEAR_CALLS = 8, 48, 2
# In bits: any copy; an offset that is not from the natural place; a copy within this call's own output; and one rank's
# input where a reduction should be, which is first of all a reduction that counted only that rank.
_COPY_COST, _ANCHOR_COST, _OWN_OUTPUT_COST, _UNREDUCED_COST = 3, 2, 2, 3


@dataclass(frozen=True)
class _Alignment:
    """A possible source: output byte q may hold the origin's byte q + `shift`."""

    origin: Origin
    shift: int
    cost: float
    confirmed: bool
    """Whether the run ends just where the origin's window does."""


def copy_hypotheses(context: DiagnosisContext, calls: list[SourceCall], start: int) -> list[Hypothesis]:
    """That the bytes from `start` were copied from an input or output of one of these calls."""
    me = context.case.world_rank(context.wrong_call.rank)
    origins = [origin for call in calls for origin in outputs_of(call, me)]
    for call in calls:
        payload = call.payload
        cheap = payload.case.reduce is None or (
            payload.tables == context.payload.tables and payload.group_size <= _MOST_INPUT_TABLES
        )
        if cheap and (call.ago == 0 or len(origins) + payload.group_size < _MOST_INPUTS):
            origins += inputs_of(call, range(payload.group_size))
    alignments = _search(context, origins, context.diff.observed[start : start + _LOOK_AHEAD], start)
    return [
        _as_hypothesis(context, alignment) for alignment in _best(chain(alignments, _nearby(context, origins, start)))
    ]


def share_hypotheses(context: DiagnosisContext, calls: list[SourceCall], start: int) -> Iterator[list[Hypothesis]]:
    """That one rank's share of a sum, or one partial sum, was copied from elsewhere.

    For each share in turn, the other ranks' are subtracted from the wrong sum, and what is left is searched for.
    """
    payload, dtype, diff = context.payload, context.dtype, context.diff
    if context.case.reduce != "sum" or dtype.family == "bool" or payload.group_size > _MOST_RANKS_IN_A_SUM:
        return
    start -= start % dtype.size
    stop = min(start + _LOOK_AHEAD, diff.length)
    related = [call for call in calls if call.payload.tables == payload.tables]
    right = diff.segments[0]
    for ranks in _shares(payload.group_size):
        table = fold("sum", (np.frombuffer(payload.tables.of(rank), dtype.numpy) for rank in ranks), 1).tobytes()
        others = replace(right, table=_subtract(right.table, table, dtype.numpy).tobytes())
        apparent = _subtract(diff.observed[start:stop], others.read(start, stop), dtype.numpy).view(np.uint8)
        origins = [
            Origin(call, [replace(call.payload.input(call.serial, 0), table=table)], ranks[0]) for call in related
        ]
        if len(ranks) == 1 and payload.group_size <= _FEW_RANKS:
            # A buffer that is reused while it is still being sent holds a result, this call's or an earlier one's.
            origins += (origin for call in related[:_LATEST_RELATED] for origin in outputs_of(call, 0))
            origins += (
                origin
                for call in related[:_LATEST_RELATED]
                for origin in inputs_of(call, range(payload.group_size))
                if origin.rank != ranks[0]
            )
            origins += (
                origin
                for call in calls[:_LATEST_CALLS]
                if call not in related
                for origin in _own_input(context, call, ranks[0])
            )
        yield [
            _as_share(context, alignment, ranks, others)
            for alignment in _best(_search(context, origins, apparent, start))
        ]


def _own_input(context: DiagnosisContext, call: SourceCall, rank: int) -> Iterator[Origin]:
    place = call.payload.case.place_of(context.case.world_rank(rank))
    return inputs_of(call, range(0) if place is None else range(place, place + 1))


def _shares(group_size: int) -> Iterator[tuple[int, ...]]:
    """Each rank alone, then the runs of neighbours whose partial sums travel round a ring."""
    for length in range(1, group_size if group_size <= _FEW_RANKS else 2):
        yield from (tuple((first + step) % group_size for step in range(length)) for first in range(group_size))


def _subtract(total: bytes | Array, part: bytes | Array, dtype: np.dtype) -> Array:
    difference: Array = np.frombuffer(total, dtype) - np.frombuffer(part, dtype)
    return difference


def _search(context: DiagnosisContext, origins: list[Origin], data: Array, start: int) -> Iterator[_Alignment]:
    """Every place in the origins where the data occurs."""
    hits: dict[int, list[Hit]] = {}
    for origin in origins:
        table = origin.segments[0].table
        if id(table) not in hits:
            hits[id(table)] = find_in(table, data)
        for hit in hits[id(table)]:
            for offset, confirmed in offsets_of(origin, hit):
                yield _align(context, origin, offset - hit.skip, start, confirmed)


def _nearby(context: DiagnosisContext, origins: list[Origin], start: int) -> Iterator[_Alignment]:
    """The likeliest places that hold the same byte, for damage that is too short to search for."""
    if context.diff.last - start < _SHORTEST_SEARCHABLE:
        byte, item = context.diff.observed[start], context.dtype.size
        for origin in [origin for origin in origins if origin.call.ago <= _NEAR_CALLS][:_NEAR_ORIGINS]:
            natural = _natural_offset(context, origin, start)
            for offset in (natural, natural - item, natural + item) if origin.call.ago == 0 else (natural,):
                if 0 <= offset < origin.length and read_joined(origin.segments, offset, offset + 1)[0] == byte:
                    yield _align(context, origin, offset, start, False)


def _best(alignments: Iterable[_Alignment]) -> list[_Alignment]:
    """The few cheapest alignments, and the few cheapest of the confirmed ones."""
    distinct = {(id(alignment.origin), alignment.shift): alignment for alignment in alignments}.values()
    cheapest = sorted(distinct, key=lambda alignment: alignment.cost)
    confirmed = [alignment for alignment in cheapest[_TRIED:] if alignment.confirmed]
    return cheapest[:_TRIED] + confirmed[:_TRIED]


def _natural_offset(context: DiagnosisContext, origin: Origin, byte: int) -> int:
    """The origin's offset that would lie at this output byte if only the rank or the call were wrong."""
    if origin.rank is None and origin.call.payload.case.reduce is None:
        return byte
    flow = context.flow_at(byte)
    return byte + (flow.start - flow.at) * context.dtype.size


def _align(context: DiagnosisContext, origin: Origin, offset: int, start: int, confirmed: bool) -> _Alignment:
    """An alignment and its cost. A round or small displacement is cheap to state; one that chance threw up is not."""
    moved, piece = offset - _natural_offset(context, origin, start), max(1, context.case.size)
    other_anchors = (moved % piece, -moved % piece, offset, offset - start)
    cost = _COPY_COST + min(_bits_to_state(moved), _ANCHOR_COST + min(map(_bits_to_state, other_anchors)))
    if origin.call.ago:
        cost += 1 + log2(origin.call.ago)
    if origin.rank is not None:
        cost += log2(origin.call.payload.group_size)
        if context.case.reduce is not None:
            cost += _UNREDUCED_COST
    elif not origin.call.ago:
        cost += _OWN_OUTPUT_COST
    return _Alignment(origin, offset - start, cost, confirmed)


def _bits_to_state(number: int) -> float:
    """The cost of naming an offset. Factors of two are free, since faults come in frames and pages."""
    odd_part = abs(number) // (number & -number) if number else 0
    return 4 + 1.5 * log2(odd_part) if number else 0


def _read_shifted(segments: list[Segment], length: int, shift: int, low: int, high: int) -> Array:
    """The segments as they would lie at output bytes `low` to `high`, with zeros where they do not reach."""
    data = np.zeros(high - low, np.uint8)
    first, last = max(low + shift, 0), min(high + shift, length)
    if first < last:
        data[first - shift - low : last - shift - low] = read_joined(segments, first, last)
    return data


def _as_hypothesis(context: DiagnosisContext, alignment: _Alignment) -> Hypothesis:
    origin, shift, call = alignment.origin, alignment.shift, alignment.origin.call
    is_stale, is_ahead = call.ago > 0 and call.serial < context.wrong_call.serial, _is_ahead(context, call)
    particulars: Particulars = {"calls_ahead" if is_ahead else "calls_ago": call.ago} if call.ago else {}
    return Hypothesis(
        "stale" if is_stale else "overtaken" if is_ahead else "misplaced",
        partial(_read_shifted, origin.segments, origin.length, shift),
        lambda start, stop: _name_source(context, origin, start + shift, stop + shift),
        alignment.cost,
        context.rate,
        by_byte=True,
        valid=(-shift, origin.length - shift),
        particulars=particulars,
        source=lambda byte: _source(context, origin, byte + shift, byte + shift + 1),
        calls_ago=None if is_ahead else call.ago or None,
        earlier=call.as_trial() if is_stale else None,
    )


def _is_ahead(context: DiagnosisContext, call: SourceCall) -> bool:
    """Whether it is a later call. Those in flight together are of one age, so data from another is only misplaced."""
    return call.serial > context.wrong_call.serial and context.case.in_flight == 1


def _as_share(context: DiagnosisContext, alignment: _Alignment, ranks: tuple[int, ...], others: Segment) -> Hypothesis:
    """The hypothesis that these ranks' share came from the alignment, and the `others`' was right."""
    share, dtype, case = _as_hypothesis(context, alignment), context.dtype, context.case
    whose = sorted(case.world_rank(rank) for rank in ranks)

    def predict(low: int, high: int) -> Array:
        parts = (others.read(low, high).view(dtype.numpy), share.predict(low, high).view(dtype.numpy))
        return fold("sum", parts, 2).view(np.uint8)

    def describe(start: int, stop: int) -> str:
        if len(ranks) == 1:
            return f"rank {whose[0]}'s share of the sum was taken from {share.words(start, stop)}"
        span = name_span(start + alignment.shift, stop + alignment.shift, dtype.size)
        when = _name_call(context, alignment.origin.call)
        return f"the partial sum of {name_ranks(whose)} was that of their {span}{when}"

    rounds_from = 2.0 ** (dtype.digits - 1) if dtype.family == "float" else None
    cost, particulars = share.cost + len(ranks) - 1, share.particulars | {"share_of": whose}
    return replace(
        share,
        predict=predict,
        describe=describe,
        cost=cost,
        by_byte=False,
        rounds_from=rounds_from,
        particulars=particulars,
    )


def _source(context: DiagnosisContext, origin: Origin, start: int, stop: int) -> tuple[int | None, int]:
    """The world rank and the byte of its input at which this part of an origin starts, if one rank sent it all."""
    payload, case = origin.call.payload, origin.call.payload.case
    if origin.rank is not None:
        return case.world_rank(origin.rank), start
    place, item = case.place_of(context.case.world_rank(context.wrong_call.rank)) or 0, case.itemsize
    for flow in flows(case, payload.group_size, place):
        if flow.source is not None and flow.at * item <= start and stop <= (flow.at + flow.count) * item:
            return case.world_rank(flow.source), start + (flow.start - flow.at) * item
    return None, start


def _name_source(context: DiagnosisContext, origin: Origin, start: int, stop: int) -> str:
    case = origin.call.payload.case
    rank, first = _source(context, origin, start, stop)
    span = name_span(first, first + stop - start, case.itemsize)
    if rank is not None and _is_ahead(context, origin.call):
        return f"rank {rank}'s input to {_name_later_call(context, origin.call)}, {span}"
    owner = f"rank {rank}'s" if rank is not None else "the result's" if case.reduce else "the output's"
    return f"{owner} {span}{_name_call(context, origin.call)}"


def _name_call(context: DiagnosisContext, call: SourceCall) -> str:
    if not call.ago:
        return ""
    if _is_ahead(context, call):
        return f" of {_name_later_call(context, call)}"
    if call.serial > context.wrong_call.serial:
        return " of another call in flight"
    when = "from the call before" if call.ago == 1 else f"from {plural(call.ago, 'call')} earlier"
    return f" {when}{_name_if_other(context, call)}"


def _name_later_call(context: DiagnosisContext, call: SourceCall) -> str:
    return ("the next call" if call.ago == 1 else f"the call {call.ago} later") + _name_if_other(context, call)


def _name_if_other(context: DiagnosisContext, call: SourceCall) -> str:
    case = call.payload.case
    return "" if case == context.case else f" ({case.op} of {case.dtype} x {case.count})"
