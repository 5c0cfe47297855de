"""Each rank's buffer as a bar. The hue says whose bytes a piece holds, and the shade how far along in their input."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from xml.etree.ElementTree import Element

from rankproof.model.cases import DTYPES, REDUCING_OPS
from rankproof.model.guard import GuardFinding
from rankproof.model.sweep import Picture, Piece, SweepFinding
from rankproof.report.markup import tag
from rankproof.units import format_spans, name_ranks, plural

_HUES = 8
_TICK_GAP = 0.08
_MOST_LISTED = 200
_PLAIN_KINDS = ("unwritten", "zeroed")
"""Their name says it all."""


@dataclass(frozen=True)
class _Scale:
    """What all the bars of a finding share."""

    start: int
    stop: int
    """An overrun lies outside its buffer, so the bars may start before 0 and stop after the longest."""
    step: int
    """Bytes in the unit that positions are given in: an element, unless some piece starts inside one."""
    source_length: int
    sources: tuple[int, ...]
    unsourced: str
    """What to call right bytes that are no one rank's."""

    @property
    def unit(self) -> str:
        return "element" if self.step > 1 else "byte"

    def share(self, length: int) -> float:
        return length / (self.stop - self.start)

    def span(self, start: int, stop: int) -> str:
        return format_spans([(start // self.step, stop // self.step)])

    def hue(self, rank: int | None) -> str:
        if rank is None:
            return "nobody"
        # A rank keeps its hue from one finding to the next, where there are hues enough.
        return f"hue{(rank if max(self.sources) < _HUES else self.sources.index(rank)) % _HUES}"


def draw_pictures(finding: SweepFinding, ranks: int) -> Element:
    pictures, scale = finding.pictures, _measure(finding)
    wrong = [(picture, piece) for picture in pictures for piece in picture.pieces if piece.kind != "right"]
    drawn = len({picture.rank for picture in pictures})
    return tag(
        "figure.buffers",
        (_row(picture, scale, _roles(finding).get(picture.rank)) for picture in pictures),
        tag("div.buffer", tag("span.owner", scale.unit), tag("div.axis", _ticks(pictures, scale)), aria_hidden="true"),
        tag(
            "figcaption.legend",
            _legend(pictures, scale),
            tag("span", f"{drawn:,} of {plural(ranks, 'rank')} drawn") if drawn < ranks else None,
        ),
        _list_wrong(wrong, scale) if wrong else None,
    )


def draw_ranks(finding: SweepFinding | GuardFinding, ranks: int) -> Element:
    """Draw one bar of all the ranks, for when there are no buffers to show, or too many."""
    known = dict.fromkeys(finding.ranks, "saw it") | _roles(finding) | dict.fromkeys(finding.missing, "never arrived")
    states = (known.get(rank, "") for rank in range(ranks))
    pieces, at = [], 0
    for state, run in groupby(states):
        width = sum(1 for _ in run)
        name = name_ranks(range(at, at + width))
        look = {"saw it": "spoiled.marked", "": "nobody"}.get(state, "spoiled.wrong.marked")
        labels = (tag("span.label", _fitting(text)) for text in (name, state) if text)
        style = f"--at:{at / ranks:.4%};--width:{width / ranks:.4%}"
        pieces.append(tag(f"div.piece.{look}", labels, style=style, title=f"{name} {state}"))
        at += width
    return tag("figure.buffers.ranks", tag("div.buffer", tag("span.owner", "all ranks"), tag("div.bar", pieces)))


def _roles(finding: SweepFinding | GuardFinding) -> dict[int, str]:
    """What to call each rank that is blamed."""
    if (blame := finding.blame) is None:
        return {}
    if blame.culprit == "link":
        return dict.fromkeys(blame.ranks, "on the bad link")
    return dict.fromkeys(blame.ranks, "at fault")


def _measure(finding: SweepFinding) -> _Scale:
    pieces = [piece for picture in finding.pictures for piece in picture.pieces]
    size = DTYPES[finding.dtype].size if finding.dtype in DTYPES else 1
    aligned = not any(edge % size for piece in pieces for edge in (piece.start, piece.stop, piece.source_start or 0))
    return _Scale(
        start=min([0, *(piece.start for piece in pieces)]),
        stop=max(1, *(picture.length for picture in finding.pictures), *(piece.stop for piece in pieces)),
        step=size if aligned else 1,
        source_length=max([1, *((piece.source_start or 0) + piece.stop - piece.start for piece in pieces)]),
        sources=tuple(sorted({piece.source_rank for piece in pieces if piece.source_rank is not None})),
        unsourced="the reduced result" if finding.op in REDUCING_OPS else "right",
    )


def _row(picture: Picture, scale: _Scale, role: str | None) -> Element:
    wrong = sum(piece.stop - piece.start for piece in picture.pieces if piece.kind != "right")
    name = f"rank {picture.rank}" + ("" if picture.buffer == "output" else f" {picture.buffer}")
    return tag(
        "div.buffer",
        tag(
            "span.owner",
            name,
            " ",
            tag("b.fail", "✕") if wrong else tag("b.pass", "✓"),
            tag("small.guilty", role) if role else None,
        ),
        tag(
            "div.bar",
            (_piece(piece, scale) for piece in picture.pieces),
            role="img",
            aria_label=f"{name}: {plural(picture.length // scale.step, scale.unit)}, {wrong // scale.step:,} wrong",
        ),
    )


def _piece(piece: Piece, scale: _Scale) -> Element:
    is_wrong, width = piece.kind != "right", piece.stop - piece.start
    style = f"--at:{scale.share(piece.start - scale.start):.4%};--width:{scale.share(width):.4%}"
    if piece.source_start is not None:
        shades = (14 + 56 * (piece.source_start + along) / scale.source_length for along in (0, width))
        style += ";--from:{:.0f}%;--to:{:.0f}%".format(*shades)
    who, which = _origin(piece, scale)
    placeless = piece.source_rank is None and piece.source_start is None
    look = "spoiled" if is_wrong and placeless else scale.hue(piece.source_rank)
    if is_wrong:
        look, label, letters = f"{look}.wrong", [_fitting("✕"), _fitting(f" {who}", beside=1)], len(f"✕ {who}")
    else:
        label, letters = [_fitting(who)], len(who)
    return tag(
        f"div.piece.{look}",
        tag("span.label", label),
        tag("span.label", _fitting(which, max(0, letters - len(which)))) if which else None,
        style=style,
        title=f"{scale.unit}s {scale.span(piece.start, piece.stop)}: {_describe(piece, scale)}",
    )


def _fitting(text: str, beside: int = 0) -> Element:
    """Make text that the style sheet hides, rather than cuts, where its piece is too narrow."""
    return tag("span.fitting", text, style=f"--letters:{len(text) + beside}")


def _origin(piece: Piece, scale: _Scale) -> tuple[str, str]:
    """Write the two lines of a piece's label."""
    start = piece.source_start
    which = "" if start is None else f"[{scale.span(start, start + piece.stop - piece.start)}]"
    if piece.calls_ago is not None:
        return piece.kind, f"({plural(piece.calls_ago, 'call')} ago)"
    if piece.source_rank is not None and piece.kind in ("right", "misplaced"):
        return f"rank {piece.source_rank}", which
    if piece.kind == "right":
        return "result" if which else "right", which
    return piece.kind, which or ("" if piece.kind in (piece.text, *_PLAIN_KINDS) else piece.text)


def _describe(piece: Piece, scale: _Scale) -> str:
    if piece.kind != "right":
        return f"{piece.kind}: {piece.text}" if piece.text not in ("", piece.kind) else " ".join(_origin(piece, scale))
    return "right" if piece.source_rank is None else f"right, from {' '.join(_origin(piece, scale))}"


def _ticks(pictures: tuple[Picture, ...], scale: _Scale) -> Iterator[Element]:
    """Mark the ends, then the edges of wrong pieces, then the others, as far as their numbers fit side by side."""
    pieces = sorted(
        (piece for picture in pictures for piece in picture.pieces), key=lambda piece: piece.kind == "right"
    )
    edges: list[int] = []
    for edge in (scale.start, scale.stop, *(edge for piece in pieces for edge in (piece.start, piece.stop))):
        if all(scale.share(abs(edge - other)) >= _TICK_GAP for other in edges):
            edges.append(edge)
    for edge in sorted(edges):
        yield tag("span", str(edge // scale.step), style=f"--at:{scale.share(edge - scale.start):.4%}")


def _legend(pictures: tuple[Picture, ...], scale: _Scale) -> Iterator[Element]:
    pieces = [piece for picture in pictures for piece in picture.pieces]
    if len(scale.sources) <= _HUES:
        yield from (tag("span", tag(f"i.swatch.{scale.hue(rank)}"), f"from rank {rank}") for rank in scale.sources)
    if any(piece.kind == "right" and piece.source_rank is None for piece in pieces):
        yield tag("span", tag("i.swatch.nobody"), scale.unsourced)
    yield tag("span", tag("i.swatch.spoiled.wrong"), "✕ wrong")
    if any(piece.source_start is not None for piece in pieces):
        yield tag("span", "the shade deepens along each source")


def _list_wrong(wrong: list[tuple[Picture, Piece]], scale: _Scale) -> Element:
    rows = (
        tag(
            "tr",
            tag("td", f"rank {picture.rank}'s {picture.buffer}"),
            tag("td", scale.span(piece.start, piece.stop)),
            tag("td", _describe(piece, scale)),
        )
        for picture, piece in wrong[:_MOST_LISTED]
    )
    head = tag("thead", tag("tr", (tag("th", name, scope="col") for name in ("buffer", f"{scale.unit}s", "hold"))))
    shown = f"the first {_MOST_LISTED} of " if len(wrong) > _MOST_LISTED else ""
    summary = tag("summary", f"List {shown}{plural(len(wrong), 'wrong piece')}")
    return tag("details", summary, tag("div.scrolls", tag("table", head, tag("tbody", rows))))
