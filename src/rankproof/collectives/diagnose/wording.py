"""Puts the hypotheses that cover a buffer into words and pieces."""

from collections import Counter
from dataclasses import replace

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.hypothesis import Match
from rankproof.collectives.evidence import Explanation
from rankproof.model.sweep import Particulars, Piece

_LINES = 4
_PIECES_KEPT = 48
_RUNS_NAMED, _SEAMS_NAMED = 3, 2


def as_explanation(
    context: DiagnosisContext, matches: list[Match], seams: list[tuple[int, int]], rivals: int
) -> Explanation:
    """Join matches into one explanation, whose kind is that of the most bytes.

    `seams` are single elements between the matches that nothing explains. `rivals` counts other sources that fit too.
    """
    weight: Counter[str] = Counter()
    for match in matches:
        weight[match.hypothesis.kind] += match.wrong_bytes
    kind = weight.most_common(1)[0][0]
    main = max((match for match in matches if match.hypothesis.kind == kind), key=_prominence)
    pieces = [piece for match in matches for piece in _pieces(context, match)]
    pieces += [Piece(start, stop, "unexplained", "unexplained") for start, stop in seams]
    lines = _lines(context, main) + [line for match in matches if match is not main for line in _lines(context, match)]
    if rivals:
        lines[0] += " (or the same bytes from another place: the run is too short to tell)"
    if len(lines) > _LINES:
        more = "many" if any(match.is_patchy for match in matches) else len(lines) - _LINES + 1
        lines[_LINES - 1 :] = [f"and {more} more stretches like these"]
    lines += [f"{context.place(*seam)}, at the edge of a stretch: unexplained" for seam in seams[:_SEAMS_NAMED]]
    particulars: Particulars = dict(main.hypothesis.particulars)
    if main.hypothesis.source is not None and not rivals:
        rank, start = main.hypothesis.source(main.runs[0][0])
        particulars |= {"at_byte": main.runs[0][0], "source_byte": start}
        if rank is not None:
            particulars["source_rank"] = rank
    score = float(sum(match.score for match in matches))
    return Explanation(
        kind, score, "\n".join(lines), main.hypothesis.signature, _tidy(pieces), particulars, main.hypothesis.earlier
    )


def _prominence(match: Match) -> tuple[bool, int]:
    """A sort key for the match to describe first: the longest, unless it only says that the others repeat."""
    return (bool(match.hypothesis.cost) or not match.hypothesis.scattered, match.wrong_bytes)


def _lines(context: DiagnosisContext, match: Match) -> list[str]:
    hypothesis, runs = match.hypothesis, match.runs
    if not isinstance(hypothesis.describe, str):
        verb = "filled with " if hypothesis.by_byte else ""
        exact = runs[:-1] if match.is_patchy else runs
        return [f"{context.place(*run)}: {verb}{hypothesis.describe(*run)}" for run in exact]
    if len(runs) <= _RUNS_NAMED:
        return [f"{' and '.join(context.place(*run) for run in runs)}: {hypothesis.describe}"]
    last = (runs[-1][1] - 1) // context.dtype.size
    return [f"{context.place(*runs[0])}, and more such up to element {last}: {hypothesis.describe}"]


def _pieces(context: DiagnosisContext, match: Match) -> list[Piece]:
    hypothesis, pieces = match.hypothesis, []
    for start, stop in match.runs:
        rank, first = hypothesis.source(start) if hypothesis.source else (None, None)
        pieces.append(
            Piece(start, stop, hypothesis.kind, hypothesis.words(start, stop), rank, first, hypothesis.calls_ago)
        )
    if match.is_patchy:
        pieces[-1] = replace(pieces[-1], text=f"in places: {pieces[-1].text}")
    return pieces


def _tidy(pieces: list[Piece]) -> tuple[Piece, ...]:
    """Put pieces in order, cut their overlaps, and sum up the last ones if there are too many."""
    tidy: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if tidy and piece.start < tidy[-1].stop:
            tidy[-1] = replace(tidy[-1], stop=piece.start)
        tidy.append(piece)
    tidy = [piece for piece in tidy if piece.start < piece.stop]
    if len(tidy) > _PIECES_KEPT:
        tidy[_PIECES_KEPT - 1 :] = [
            Piece(tidy[_PIECES_KEPT - 1].start, tidy[-1].stop, tidy[-1].kind, "and so on, in places")
        ]
    return tuple(tidy)
