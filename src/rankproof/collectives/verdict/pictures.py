"""Each rank's buffer in a finding's call, cut into pieces by where its bytes came from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rankproof.collectives.diagnose.causes import UNEXPLAINED, ExaminedCall
from rankproof.collectives.evidence import Observation
from rankproof.model.cases import Case
from rankproof.model.meaning import flows
from rankproof.model.sweep import Picture, Piece
from rankproof.units import members

_MOST_RANKS = 12
_MOST_REGIONS = 16
# Both ends of a link. All the ranks of a guilty host would crowd out those that saw the wrong bytes.
_MOST_GUILTY_RANKS = 2


def draw_pictures(example: ExaminedCall, kind: str, world: int, guilty: Sequence[int] = ()) -> tuple[Picture, ...]:
    """Draw the buffers of the ranks that were examined, and of those that passed, to show what right looks like."""
    failure, case = example.failure, example.failure.case
    if kind == "overrun" and (stray := example.explanation(kind)) and stray.pieces:
        # The buffer, then the stray bytes, which lie outside it or between its elements.
        return (
            Picture(example.observation.rank, str(stray.particulars["buffer"]), stray.pieces[0].stop, stray.pieces),
        )
    by_nearness = sorted(failure.observations, key=lambda seen: -abs(seen.serial - example.observation.serial))
    observations = {seen.rank: seen for seen in (*by_nearness, example.observation) if seen.total}
    failed = set(members(failure.ranks))
    right = [rank for rank in case.group or range(world) if rank not in failed] if observations else []
    # The guilty come first, even a sender whose own output is right.
    drawn = sorted([*observations, *right], key=lambda rank: rank not in guilty[:_MOST_GUILTY_RANKS])[:_MOST_RANKS]
    pictures = (
        _draw(case, world, rank, _wrong_pieces(ExaminedCall(failure, observations[rank]), kind), observations[rank])
        if rank in observations
        else _draw(case, world, rank, [], None)
        for rank in sorted(drawn)
    )
    return tuple(picture for picture in pictures if picture.length)


def _wrong_pieces(witness: ExaminedCall, kind: str) -> list[Piece]:
    observation, size = witness.observation, witness.failure.case.itemsize
    explanation = witness.explanation(kind) or next(iter(observation.explanations), None)
    if explanation is not None and explanation.pieces:
        return list(explanation.pieces)
    pieces = [Piece(start * size, stop * size, UNEXPLAINED, "wrong") for start, stop in observation.ranges]
    if sum(stop - start for start, stop in observation.ranges) < observation.wrong:
        pieces[-1] = replace(pieces[-1], stop=observation.total * size, text="wrong in places")
    return pieces


def _draw(case: Case, world: int, rank: int, wrong: list[Piece], observation: Observation | None) -> Picture:
    size = case.itemsize
    incoming = flows(case, case.group_size(world), case.place_of(rank) or 0)
    length = observation.total * size if observation else sum(flow.count for flow in incoming) * size
    regions = [Piece(0, length, "right", "right")]
    if len(incoming) <= _MOST_REGIONS and (observation is None or observation.buffer == "output"):
        sources = [None if flow.source is None else case.world_rank(flow.source) for flow in incoming]
        regions = [
            Piece(flow.at * size, (flow.at + flow.count) * size, "right", "right", source, flow.start * size)
            for flow, source in zip(incoming, sources, strict=True)
        ]
    pieces, at = [], 0
    for piece in wrong:
        pieces += [*_between(regions, at, piece.start), piece]
        at = piece.stop
    return Picture(
        rank, observation.buffer if observation else "output", length, (*pieces, *_between(regions, at, length))
    )


def _between(regions: list[Piece], start: int, stop: int) -> Iterator[Piece]:
    """Yield the parts of the regions that lie from `start` to `stop`."""
    for region in regions:
        low, high = max(start, region.start), min(stop, region.stop)
        if low < high:
            origin = None if region.source_start is None else region.source_start + low - region.start
            yield replace(region, start=low, stop=high, source_start=origin)
