"""`grad`'s numbers: each microbatch's weight, and each parameter's scale and residual, with bars against 1."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from rankproof.report.markup import Content, tag
from rankproof.report.stored import ParameterRow, WeightRow
from rankproof.units import name_ranks, plural

_OPEN_ROWS = 24
# A bar is full at half or twice the right value, unless some value lies further out.
_LEAST_REACH = 1.0
# The bars of residuals span float32's rounding error up to 1.
_DECADES = 7


def draw_weights(weights: Sequence[WeightRow]) -> Element:
    reach = _reach([each.weight for each in weights])
    rows = [
        (
            _number(each.step),
            tag("td", name_ranks(each.ranks)),
            _number(each.microbatch),
            _number(each.tokens, ",.10g"),
            _number(each.share, ".4g"),
            _number(each.weight, ".3f"),
            _against_one(each.weight, reach),
        )
        for each in weights
    ]
    columns = ("step.number", "rank", "microbatch.number", "tokens.number", "share.number", "weight.number")
    return tag(
        "div",
        tag(
            "p.muted",
            "The share is the factor on a microbatch's own gradient. The weight is how much each of its tokens counts, "
            "over what it should: 1 is right.",
        ),
        _table((*columns, "under ◂ 1 ▸ over.centred"), rows),
    )


def draw_parameters(parameters: Sequence[ParameterRow]) -> Element:
    reach = _reach([each.scale for each in parameters])
    rows = [
        (
            tag("td", tag("code", each.name)),
            tag("td", each.check),
            _number(each.step),
            _number(each.scale, ".4f"),
            _against_one(each.scale, reach),
            _number(each.residual, ".1e"),
            _residual_bar(each.residual),
        )
        for each in sorted(parameters, key=_error, reverse=True)
    ]
    columns = ("parameter", "check", "step.number", "scale.number", "under ◂ 1 ▸ over.centred", "residual.number")
    return tag(
        "div",
        tag(
            "p.muted",
            "A gradient is its scale times the right one, plus an error whose relative size is the residual: "
            "1 and 0 are right. The worst come first.",
        ),
        _table((*columns, f"1e-{_DECADES} to 1"), rows),
    )


def _error(parameter: ParameterRow) -> float:
    """To two places, so that parameters which differ by noise alone stay in the model's order."""
    if parameter.scale is None or parameter.residual is None:
        return math.inf
    return round(math.hypot(parameter.scale - 1, parameter.residual), 2)


def _table(columns: Sequence[str], rows: Sequence[Content]) -> Content:
    def part(shown: Sequence[Content]) -> Element:
        head = (tag(f"th.{style}", name, scope="col") for name, _, style in (each.partition(".") for each in columns))
        body = (tag("tr", row) for row in shown)
        return tag("div.scrolls", tag("table.ratios", tag("thead", tag("tr", head)), tag("tbody", body)))

    rest = rows[_OPEN_ROWS:]
    return part(rows[:_OPEN_ROWS]), tag(
        "details", tag("summary", plural(len(rest), "more row")), part(rest)
    ) if rest else None


def _number(value: float | None, spec: str = "") -> Element:
    return tag("td.number", "-" if value is None else format(value, spec))


def _reach(ratios: Sequence[float | None]) -> float:
    return max([_LEAST_REACH, *(abs(math.log2(ratio)) for ratio in ratios if ratio is not None and ratio > 0)])


def _against_one(ratio: float | None, reach: float) -> Element:
    """On a log scale, so that half and twice are equally far."""
    if ratio is None:
        return tag("td")
    along = math.log2(ratio) / reach / 2 if ratio > 0 else -0.5
    bar = tag("i", style=f"--at:{0.5 + min(along, 0):.1%};--width:{abs(along):.1%}")
    return tag("td", tag("div.gauge.centred", bar, aria_hidden="true"))


def _residual_bar(residual: float | None) -> Element:
    if residual is None:
        return tag("td")
    along = min(1, max(0, 1 + math.log10(residual) / _DECADES)) if residual > 0 else 0
    return tag("td", tag("div.gauge", tag("i", style=f"--at:0%;--width:{along:.1%}"), aria_hidden="true"))
