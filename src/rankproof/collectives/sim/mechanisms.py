"""What goes wrong: one function per mechanism. Each does what the faulty code or hardware would do, and no more."""

from dataclasses import replace

import numpy as np

from rankproof.collectives.payload.mixing import mix_each
from rankproof.collectives.sim.fault import Site
from rankproof.collectives.sim.jaccl import FRAMES_IN_FLIGHT, frame_size
from rankproof.collectives.sim.peers import combine, read_view, write_view
from rankproof.errors import RankproofError
from rankproof.model.cases import DTYPES, Array
from rankproof.units import MIB


class StopError(RankproofError):
    """The call does not return on this rank. Whoever planted the fault acts that out."""

    def __init__(self, how: str) -> None:
        super().__init__(how)
        self.how = how


ABSENT, STUCK, KILLED, RAISED = "absent", "stuck", "killed", "raised"
ERROR_TEXT = "work request completed with status 12 (retry count exceeded)"


def never_arrive(site: Site) -> None:
    raise StopError(ABSENT)


def never_return(site: Site) -> None:
    raise StopError(STUCK)


def die(site: Site) -> None:
    raise StopError(KILLED)


def raise_error(site: Site) -> None:
    raise StopError(RAISED)


def skip_copy(site: Site) -> None:
    """The bytes keep what lay there before the call."""
    site.take(site.before)


def clear(site: Site) -> None:
    site.chosen[:] = 0


def scramble(site: Site) -> None:
    """The bytes are replaced by random ones."""
    count = len(site.chosen)
    site.chosen[:] = mix_each(site.draw, np.arange(count // 8 + 1)).view(np.uint8)[:count]


def read_elsewhere(site: Site) -> None:
    """The bytes are read from another offset. Those whose source would lie outside the buffer stay right."""
    length = len(site.data)
    by = site.settings.by.within(length, site.case.itemsize)
    start, stop = max(site.start, -by), min(site.stop, length - by)
    if start < stop:
        site.data[start:stop] = site.data[start + by : stop + by].copy()


def swap_halves(site: Site) -> None:
    elements = site.elements
    half = len(elements) // 2
    elements[: 2 * half] = np.roll(elements[: 2 * half], half)


def swap_sources(site: Site) -> None:
    """The first and the last piece change places."""
    first, last = site.flows[0], site.flows[-1]
    if len(site.flows) > 1:
        site.take(site.peers.output(None, [last, *site.flows[1:-1], first]))


def take_next_piece(site: Site) -> None:
    """An op that cuts its input hands out the pieces one rank off."""
    if site.case.op in ("reduce_scatter", "scatter", "all_to_all") and not site.case.uneven:
        start = (site.place + 1) % site.group_size * site.case.count
        site.take(site.peers.output(site.case.reduce, [replace(flow, start=start) for flow in site.flows]))


def hear_wrong_peer(site: Site) -> None:
    if site.case.op == "send_recv":
        (flow,) = site.flows
        site.take(site.peers.piece(((flow.source or 0) + 1) % site.group_size, flow))


def deliver_earlier(site: Site) -> None:
    """The bytes are those of an earlier call."""
    if len(site.earlier) >= site.settings.ago:
        site.take(site.earlier[site.settings.ago - 1].data)


def deliver_earlier_size(site: Site) -> None:
    """As `deliver_earlier`, in the first call of a new size."""
    if site.earlier and site.earlier[0].case.size != site.case.size:
        deliver_earlier(site)


def deliver_earlier_dtype(site: Site) -> None:
    """As `deliver_earlier`, in the first call of a new dtype."""
    if site.earlier and site.earlier[0].case.dtype != site.case.dtype:
        deliver_earlier(site)


def leave_out(site: Site) -> None:
    """The reduction's identity stands in for the contribution."""
    reduction, kind, elements = site.case.reduce, DTYPES[site.case.dtype], site.elements
    if reduction in ("max", "min"):
        if kind.is_integer:
            lowest, highest = np.iinfo(kind.numpy).min, np.iinfo(kind.numpy).max
            elements[:] = lowest if reduction == "max" else highest
        elif kind.family == "bool":
            elements[:] = reduction == "min"
        else:
            elements[:] = -np.inf if reduction == "max" else np.inf
    elif reduction == "band":
        elements[:] = ~np.zeros(1, kind.numpy)
    elif reduction is not None:
        elements[:] = 1 if reduction in ("prod", "land") else 0


def count_twice(site: Site) -> None:
    if site.case.reduce is not None:
        site.elements[:] = combine(site.case.reduce, [site.elements] * 2)


def count_first_for_all(site: Site) -> None:
    """Rank 0's contribution stands in for every rank's."""
    if site.case.reduce is not None:
        copies = [site.peers.piece(0, site.flows[0])] * (site.group_size - 1)
        site.take(site.peers.reduced(site.case.reduce, site.flows[0], frozenset(range(1, site.group_size)), copies))


def keep_own(site: Site) -> None:
    """The output starts as a copy of the input, and nothing is reduced into it."""
    if site.case.reduce is not None:
        site.take(site.peers.piece(site.place, site.flows[0]))


def reduce_otherwise(site: Site) -> None:
    if site.case.reduce is not None and site.settings.to in DTYPES[site.case.dtype].reductions:
        site.take(site.peers.reduced(site.settings.to, site.flows[0]))


def swap_min_and_max(site: Site) -> None:
    if site.case.reduce in ("min", "max"):
        site.take(site.peers.reduced("min" if site.case.reduce == "max" else "max", site.flows[0]))


def round_off(site: Site) -> None:
    site.elements[:] = _shorten(site.elements, site.settings.bits, np.rint)


def cut_off(site: Site) -> None:
    site.elements[:] = _shorten(site.elements, site.settings.bits, np.trunc)


def round_partial_sums(site: Site) -> None:
    """A sum is kept in an accumulator with fewer bits."""
    if site.case.reduce == "sum":
        flow = site.flows[0]
        total = np.zeros(flow.count, site.elements.dtype)
        for piece in site.peers.pieces(range(site.group_size), flow.start, flow.count):
            total = _shorten(total + piece, site.settings.bits, np.rint)
        site.take(total)


def _shorten(values: Array, bits: int, to_whole: np.ufunc) -> Array:
    """The values with only their leading bits, as after a trip through a narrower float."""
    if values.dtype.kind in "bc":
        return values
    fraction, exponent = np.frexp(values.astype(np.float64))
    shortened: Array = np.ldexp(to_whole(np.ldexp(fraction, bits)), exponent - bits).astype(values.dtype)
    return shortened


def flip_bit(site: Site) -> None:
    """One bit flips in one of the chosen elements, at random."""
    rows, bit = _bytes_by_element(site)
    rows[site.draw % len(rows), bit // 8] ^= 1 << bit % 8


def set_bit(site: Site) -> None:
    """One bit is stuck at 1 in every chosen element."""
    rows, bit = _bytes_by_element(site)
    rows[:, bit // 8] |= 1 << bit % 8


def _bytes_by_element(site: Site) -> tuple[Array, int]:
    item = site.case.itemsize
    return site.elements.view(np.uint8).reshape(-1, item), site.settings.bit % (8 * item)


def write_past_end(site: Site) -> None:
    """A copy runs on, and brings whatever follows in the library's own buffer."""
    if (target := site.request.target) is not None and target.count:
        _spill(site, target.arena, target.at + target.span)


def write_before_start(site: Site) -> None:
    if (target := site.request.target) is not None and target.count:
        _spill(site, target.arena, target.at - site.settings.bytes)


def _spill(site: Site, arena: Array, at: int) -> None:
    arena[at : at + site.settings.bytes] = np.resize(site.data, site.settings.bytes)


def use_input_as_scratch(site: Site) -> None:
    """Part of the result is worked out in the input."""
    if (source := site.request.source) is not None:
        data = read_view(source).copy()
        stop = min(site.stop, len(data))
        data[site.start : stop] = site.data[site.start : stop]
        write_view(source, data)


def send_lower_half_both_ways(site: Site) -> None:
    """ml-explore/mlx#4443: the second direction's slices start where the first's do."""
    if site.case.op == "all_gather":
        half = min((frame.start % site.case.size for frame in site.frames if frame.direction == "left"), default=0)
        site.frames[:] = [
            replace(frame, start=frame.start - half, stop=frame.stop - half) if frame.direction == "left" else frame
            for frame in site.frames
        ]


def bound_by_one_region(site: Site) -> None:
    """ml-explore/mlx#4443: a copy stops at one region's length, counted from the start of the whole output."""
    if site.case.op == "all_gather":
        site.frames[:] = [
            frame if frame.wire is None else replace(frame, stop=min(frame.stop, site.case.size))
            for frame in site.frames
        ]


def make_both_gather_mistakes(site: Site) -> None:
    send_lower_half_both_ways(site)
    bound_by_one_region(site)


def refill_staging_early(site: Site) -> None:
    """ml-explore/mlx#3451: when a frame has been sent, the next but one is staged over it before it is reduced."""
    case = site.case
    takes_the_ring = site.group_size > 2 and (
        case.size >= 8 * MIB or (case.dtype == "bfloat16" and case.count > 262_144)
    )
    ahead = FRAMES_IN_FLIGHT * frame_size(case.size)
    if case.op == "all_reduce" and not takes_the_ring:
        site.take(site.data[ahead:].copy())
