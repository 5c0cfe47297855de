"""Data from another place or another call: as it arrived, or as one share of a sum."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import log2

import numpy as np

from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry, name_span
from rankproof.collectives.diagnose.origins import Call, Hit, Origin, find_in, inputs_of, offsets_of, outputs_of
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


@dataclass(frozen=True)
class _Lead:
    """Output byte q may hold the origin's byte q + `shift`."""

    origin: Origin
    shift: int
    cost: float
    confirmed: bool


def copy_guesses(inquiry: Inquiry, calls: list[Call], start: int) -> list[Guess]:
    me = inquiry.case.world_rank(inquiry.wrong_call.rank)
    origins = [origin for call in calls for origin in outputs_of(call, me)]
    for call in calls:
        payload = call.payload
        cheap = payload.case.reduce is None or (
            payload.tables == inquiry.payload.tables and payload.size <= _MOST_INPUT_TABLES
        )
        if cheap and (call.ago == 0 or len(origins) + payload.size < _MOST_INPUTS):
            origins += inputs_of(call, range(payload.size))
    leads = _leads(inquiry, origins, inquiry.damage.observed[start : start + _LOOK_AHEAD], start)
    return [_as_guess(inquiry, lead) for lead in _best(chain(leads, _near_leads(inquiry, origins, start)))]


def share_guesses(inquiry: Inquiry, calls: list[Call], start: int) -> Iterator[list[Guess]]:
    """For each share in turn, takes the other ranks' off a wrong sum, and looks for what is left."""
    payload, dtype, damage = inquiry.payload, inquiry.dtype, inquiry.damage
    if inquiry.case.reduce != "sum" or dtype.family == "bool" or payload.size > _MOST_RANKS_IN_A_SUM:
        return
    start -= start % dtype.size
    stop = min(start + _LOOK_AHEAD, damage.length)
    related = [call for call in calls if call.payload.tables == payload.tables]
    right = damage.segments[0]
    for ranks in _shares(payload.size):
        table = fold("sum", (np.frombuffer(payload.tables.of(rank), dtype.numpy) for rank in ranks), 1).tobytes()
        others = replace(right, table=_subtract(right.table, table, dtype.numpy).tobytes())
        apparent = _subtract(damage.observed[start:stop], others.read(start, stop), dtype.numpy).view(np.uint8)
        origins = [
            Origin(call, [replace(call.payload.input(call.serial, 0), table=table)], ranks[0]) for call in related
        ]
        if len(ranks) == 1 and payload.size <= 8:
            # A buffer that is reused while it is still being sent holds a result, this call's or an earlier one's.
            origins += (each for call in related[:4] for each in outputs_of(call, 0))
            origins += (
                each for call in related[:4] for each in inputs_of(call, range(payload.size)) if each.rank != ranks[0]
            )
            origins += (
                each for call in calls[:16] if call not in related for each in _own_input(inquiry, call, ranks[0])
            )
        yield [_as_share(inquiry, lead, ranks, others) for lead in _best(_leads(inquiry, origins, apparent, start))]


def _own_input(inquiry: Inquiry, call: Call, rank: int) -> Iterator[Origin]:
    place = call.payload.case.place_of(inquiry.case.world_rank(rank))
    return inputs_of(call, range(0) if place is None else range(place, place + 1))


def _shares(size: int) -> Iterator[tuple[int, ...]]:
    """Each rank alone, then the runs of neighbours whose partial sums travel round a ring."""
    for length in range(1, size if size <= 8 else 2):
        yield from (tuple((first + step) % size for step in range(length)) for first in range(size))


def _subtract(total: bytes | Array, part: bytes | Array, dtype: np.dtype) -> Array:
    difference: Array = np.frombuffer(total, dtype) - np.frombuffer(part, dtype)
    return difference


def _leads(inquiry: Inquiry, origins: list[Origin], data: Array, start: int) -> Iterator[_Lead]:
    hits: dict[int, list[Hit]] = {}
    for origin in origins:
        table = origin.segments[0].table
        if id(table) not in hits:
            hits[id(table)] = find_in(table, data)
        for hit in hits[id(table)]:
            for offset, confirmed in offsets_of(origin, hit):
                yield _lead(inquiry, origin, offset - hit.skip, start, confirmed)


def _near_leads(inquiry: Inquiry, origins: list[Origin], start: int) -> Iterator[_Lead]:
    """A byte or two cannot be searched for, but can be compared with the likeliest places."""
    if inquiry.damage.last - start < 8:
        byte, item = inquiry.damage.observed[start], inquiry.dtype.size
        for origin in [each for each in origins if each.call.ago <= 2][:48]:
            natural = _natural_offset(inquiry, origin, start)
            for offset in (natural, natural - item, natural + item) if origin.call.ago == 0 else (natural,):
                if 0 <= offset < origin.length and read_joined(origin.segments, offset, offset + 1)[0] == byte:
                    yield _lead(inquiry, origin, offset, start, False)


def _best(leads: Iterable[_Lead]) -> list[_Lead]:
    distinct = {(id(lead.origin), lead.shift): lead for lead in leads}.values()
    cheapest = sorted(distinct, key=lambda lead: lead.cost)
    confirmed = [lead for lead in cheapest[_TRIED:] if lead.confirmed]
    return cheapest[:_TRIED] + confirmed[:_TRIED]


def _natural_offset(inquiry: Inquiry, origin: Origin, byte: int) -> int:
    """The origin's offset that would lie at this output byte if only the rank or the call were wrong."""
    if origin.rank is None and origin.call.payload.case.reduce is None:
        return byte
    flow = inquiry.flow_at(byte)
    return byte + (flow.start - flow.at) * inquiry.dtype.size


def _lead(inquiry: Inquiry, origin: Origin, offset: int, start: int, confirmed: bool) -> _Lead:
    """A round or small displacement is cheap to state; one that chance threw up is not."""
    moved, piece = offset - _natural_offset(inquiry, origin, start), max(1, inquiry.case.size)
    anchors = (moved, moved % piece, -moved % piece, offset, offset - start)
    cost = min(_bits_to_state(anchor) + 2 * bool(number) for number, anchor in enumerate(anchors))
    cost += 3 + (1 + log2(origin.call.ago) if origin.call.ago else 0)
    cost += (
        2
        if origin.rank is None and origin.call.ago == 0
        else 0
        if origin.rank is None
        else log2(origin.call.payload.size)
    )
    # One rank's input where a reduction should be is, first of all, a reduction that counted only that rank.
    cost += 3 * (inquiry.case.reduce is not None and origin.rank is not None)
    return _Lead(origin, offset - start, cost, confirmed)


def _bits_to_state(number: int) -> float:
    odd_part = abs(number) // (number & -number) if number else 0
    return 4 + 1.5 * log2(odd_part) if number else 0


def _read_shifted(segments: list[Segment], length: int, shift: int, low: int, high: int) -> Array:
    data = np.zeros(high - low, np.uint8)
    first, last = max(low + shift, 0), min(high + shift, length)
    if first < last:
        data[first - shift - low : last - shift - low] = read_joined(segments, first, last)
    return data


def _as_guess(inquiry: Inquiry, lead: _Lead) -> Guess:
    origin, shift, call = lead.origin, lead.shift, lead.origin.call
    particulars: Particulars = {"calls_ago": call.ago} if call.ago else {}
    # Calls in flight together are of one age, so data from another of them is misplaced rather than stale.
    is_stale = call.ago > 0 and call.serial < inquiry.wrong_call.serial
    return Guess(
        "stale" if is_stale else "misplaced",
        partial(_read_shifted, origin.segments, origin.length, shift),
        lambda start, stop: _name_source(inquiry, origin, start + shift, stop + shift),
        lead.cost,
        inquiry.rate,
        by_byte=True,
        valid=(-shift, origin.length - shift),
        particulars=particulars,
        source=lambda byte: _source(inquiry, origin, byte + shift, byte + shift + 1),
        calls_ago=call.ago or None,
        earlier=call.as_trial() if is_stale else None,
    )


def _as_share(inquiry: Inquiry, lead: _Lead, ranks: tuple[int, ...], others: Segment) -> Guess:
    share, dtype, case = _as_guess(inquiry, lead), inquiry.dtype, inquiry.case
    whose = sorted(case.world_rank(rank) for rank in ranks)

    def predict(low: int, high: int) -> Array:
        parts = (others.read(low, high).view(dtype.numpy), share.predict(low, high).view(dtype.numpy))
        return fold("sum", parts, 2).view(np.uint8)

    def say(start: int, stop: int) -> str:
        if len(ranks) == 1:
            return f"rank {whose[0]}'s share of the sum was taken from {share.words(start, stop)}"
        span = name_span(start + lead.shift, stop + lead.shift, dtype.size)
        return f"the partial sum of {name_ranks(whose)} was that of their {span}{_name_call(inquiry, lead.origin.call)}"

    rounds_from = 2.0 ** (dtype.digits - 1) if dtype.family == "float" else None
    cost, particulars = share.cost + len(ranks) - 1, share.particulars | {"share_of": whose}
    return replace(
        share, predict=predict, say=say, cost=cost, by_byte=False, rounds_from=rounds_from, particulars=particulars
    )


def _source(inquiry: Inquiry, origin: Origin, start: int, stop: int) -> tuple[int | None, int]:
    """The world rank and the byte of its input at which this part of an origin starts, if one rank sent it all."""
    payload, case = origin.call.payload, origin.call.payload.case
    if origin.rank is not None:
        return case.world_rank(origin.rank), start
    place, item = case.place_of(inquiry.case.world_rank(inquiry.wrong_call.rank)) or 0, case.itemsize
    for flow in flows(case, payload.size, place):
        if flow.source is not None and flow.at * item <= start and stop <= (flow.at + flow.count) * item:
            return case.world_rank(flow.source), start + (flow.start - flow.at) * item
    return None, start


def _name_source(inquiry: Inquiry, origin: Origin, start: int, stop: int) -> str:
    case = origin.call.payload.case
    rank, first = _source(inquiry, origin, start, stop)
    owner = f"rank {rank}'s" if rank is not None else "the result's" if case.reduce else "the output's"
    return f"{owner} {name_span(first, first + stop - start, case.itemsize)}{_name_call(inquiry, origin.call)}"


def _name_call(inquiry: Inquiry, call: Call) -> str:
    if not call.ago:
        return ""
    case = call.payload.case
    if call.serial > inquiry.wrong_call.serial:
        return " of another call in flight"
    when = "from the call before" if call.ago == 1 else f"from {plural(call.ago, 'call')} earlier"
    return f" {when}" if case == inquiry.case else f" {when} ({case.op} of {case.dtype} x {case.count})"
