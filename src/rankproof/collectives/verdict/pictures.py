"""Each rank's buffer in a finding's call, cut into pieces by where its bytes came from."""

from collections.abc import Iterator
from dataclasses import replace

from rankproof.cases import Case
from rankproof.collectives.diagnose.causes import UNEXPLAINED, Witness
from rankproof.collectives.evidence import Piece, Sighting
from rankproof.collectives.meaning import flows
from rankproof.collectives.results import Picture
from rankproof.units import members

_MOST_RANKS = 12
_MOST_REGIONS = 16


def draw_pictures(exhibit: Witness, kind: str, world: int) -> tuple[Picture, ...]:
    """The ranks that were examined, and those that passed the case, which show what right looks like."""
    failure, case = exhibit.failure, exhibit.failure.case
    if kind == "overrun" and (stray := exhibit.reading(kind)) and stray.pieces:
        # The buffer, then the stray bytes, which lie outside it or between its elements.
        return (Picture(exhibit.sighting.rank, str(stray.particulars["buffer"]), stray.pieces[0].stop, stray.pieces),)
    by_nearness = sorted(failure.sightings, key=lambda each: -abs(each.serial - exhibit.sighting.serial))
    sightings = {each.rank: each for each in (*by_nearness, exhibit.sighting) if each.total}
    failed = set(members(failure.ranks))
    right = [rank for rank in case.group or range(world) if rank not in failed] if sightings else []
    pictures = (
        _draw(case, world, rank, _wrong_pieces(Witness(failure, sightings[rank]), kind), sightings[rank])
        if rank in sightings
        else _draw(case, world, rank, [], None)
        for rank in sorted([*sightings, *right][:_MOST_RANKS])
    )
    return tuple(picture for picture in pictures if picture.length)


def _wrong_pieces(witness: Witness, kind: str) -> list[Piece]:
    sighting, size = witness.sighting, witness.failure.case.itemsize
    reading = witness.reading(kind) or next(iter(sighting.readings), None)
    if reading is not None and reading.pieces:
        return list(reading.pieces)
    pieces = [Piece(start * size, stop * size, UNEXPLAINED, "wrong") for start, stop in sighting.ranges]
    if sum(stop - start for start, stop in sighting.ranges) < sighting.wrong:
        pieces[-1] = replace(pieces[-1], stop=sighting.total * size, text="wrong in places")
    return pieces


def _draw(case: Case, world: int, rank: int, wrong: list[Piece], sighting: Sighting | None) -> Picture:
    size = case.itemsize
    incoming = flows(case, case.group_size(world), case.place_of(rank) or 0)
    length = sighting.total * size if sighting else sum(flow.count for flow in incoming) * size
    regions = [Piece(0, length, "right", "right")]
    if len(incoming) <= _MOST_REGIONS and (sighting is None or sighting.buffer == "output"):
        sources = [None if flow.source is None else case.world_rank(flow.source) for flow in incoming]
        regions = [
            Piece(flow.at * size, (flow.at + flow.count) * size, "right", "right", source, flow.start * size)
            for flow, source in zip(incoming, sources, strict=True)
        ]
    pieces, at = [], 0
    for piece in wrong:
        pieces += [*_between(regions, at, piece.start), piece]
        at = piece.stop
    return Picture(rank, sighting.buffer if sighting else "output", length, (*pieces, *_between(regions, at, length)))


def _between(regions: list[Piece], start: int, stop: int) -> Iterator[Piece]:
    for region in regions:
        low, high = max(start, region.start), min(stop, region.stop)
        if low < high:
            origin = None if region.source_start is None else region.source_start + low - region.start
            yield replace(region, start=low, stop=high, source_start=origin)
