"""Puts the guesses that cover a buffer into words and pieces."""

from collections import Counter
from dataclasses import replace

from rankproof.collectives.diagnose.guess import Fit
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.evidence import Explanation
from rankproof.model.sweep import Particulars, Piece

_LINES = 4
_PIECES_KEPT = 48


def as_reading(inquiry: Inquiry, fits: list[Fit], seams: list[tuple[int, int]], rivals: int) -> Explanation:
    """The kind is that of the most bytes. `seams` are single elements between pieces that nothing explains."""
    weight: Counter[str] = Counter()
    for fit in fits:
        weight[fit.guess.kind] += fit.wrong_bytes
    kind = weight.most_common(1)[0][0]
    main = max((fit for fit in fits if fit.guess.kind == kind), key=_telling)
    pieces = [piece for fit in fits for piece in _pieces(inquiry, fit)]
    pieces += [Piece(start, stop, "unexplained", "unexplained") for start, stop in seams]
    lines = _lines(inquiry, main) + [line for fit in fits if fit is not main for line in _lines(inquiry, fit)]
    if rivals:
        lines[0] += " (or the same bytes from another place: the run is too short to tell)"
    if len(lines) > _LINES:
        more = "many" if any(fit.is_patchy for fit in fits) else len(lines) - _LINES + 1
        lines[_LINES - 1 :] = [f"and {more} more stretches like these"]
    lines += [f"{inquiry.place(*seam)}, at the edge of a stretch: unexplained" for seam in seams[:2]]
    particulars: Particulars = dict(main.guess.particulars)
    if main.guess.source is not None and not rivals:
        rank, start = main.guess.source(main.runs[0][0])
        particulars |= {"at_byte": main.runs[0][0], "source_byte": start} | (
            {} if rank is None else {"source_rank": rank}
        )
    score = float(sum(fit.score for fit in fits))
    return Explanation(
        kind, score, "\n".join(lines), main.guess.signature, _tidy(pieces), particulars, main.guess.earlier
    )


def _telling(fit: Fit) -> tuple[bool, int]:
    """The longest, unless it only says that the others repeat."""
    return (bool(fit.guess.cost) or not fit.guess.scattered, fit.wrong_bytes)


def _lines(inquiry: Inquiry, fit: Fit) -> list[str]:
    guess, runs = fit.guess, fit.runs
    if not isinstance(guess.say, str):
        verb = "filled with " if guess.by_byte else ""
        return [f"{inquiry.place(*run)}: {verb}{guess.say(*run)}" for run in runs[: len(runs) - fit.is_patchy]]
    if len(runs) <= 3:
        return [f"{' and '.join(inquiry.place(*run) for run in runs)}: {guess.say}"]
    last = (runs[-1][1] - 1) // inquiry.dtype.size
    return [f"{inquiry.place(*runs[0])}, and more such up to element {last}: {guess.say}"]


def _pieces(inquiry: Inquiry, fit: Fit) -> list[Piece]:
    guess, pieces = fit.guess, []
    for start, stop in fit.runs:
        rank, first = guess.source(start) if guess.source else (None, None)
        pieces.append(Piece(start, stop, guess.kind, guess.words(start, stop), rank, first, guess.calls_ago))
    if fit.is_patchy:
        pieces[-1] = replace(pieces[-1], text=f"in places: {pieces[-1].text}")
    return pieces


def _tidy(pieces: list[Piece]) -> tuple[Piece, ...]:
    """In order, without overlap, and few."""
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
