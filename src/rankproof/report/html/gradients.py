"""`grad`'s numbers: each microbatch's weight, and each parameter's scale and residual, with bars against 1."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from rankproof.model.grad import Check, Parameter, Weight
from rankproof.model.report import Table
from rankproof.report.html.fields import draw_table
from rankproof.report.markup import Content, tag
from rankproof.units import name_ranks, plural

_OPEN_ROWS = 24
# A bar is full at half or twice the right value, unless some value lies further out.
_LEAST_REACH = 1.0
# The bars of residuals span float32's rounding error up to 1.
_DECADES = 7


def draw_checks(checks: Sequence[Check]) -> Element:
    rows = tuple((check.name, check.status, check.detail) for check in checks)
    return draw_table(Table("", ("check", "result", "on what, or why not"), rows))


def draw_weights(weights: Sequence[Weight]) -> Element:
    reach = _reach([row.weight for row in weights])
    rows = [
        (
            _number(row.step),
            tag("td", name_ranks(row.ranks)),
            _number(row.microbatch),
            _number(row.tokens, ",.10g"),
            _number(row.share, ".4g"),
            _number(row.weight, ".3f"),
            _against_one(row.weight, reach),
        )
        for row in weights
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


def draw_parameters(parameters: Sequence[Parameter]) -> Element:
    reach = _reach([row.scale for row in parameters])
    rows = [
        (
            tag("td", tag("code", row.name)),
            tag("td", row.check),
            _number(row.step),
            _number(row.scale, ".4f"),
            _against_one(row.scale, reach),
            _number(row.residual, ".1e"),
            _residual_bar(row.residual),
        )
        for row in sorted(parameters, key=_error, reverse=True)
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


def _error(parameter: Parameter) -> float:
    """Measure how wrong a gradient is, to two places: those that differ by noise alone keep the model's order."""
    if not math.isfinite(parameter.scale + parameter.residual):
        return math.inf
    return round(math.hypot(parameter.scale - 1, parameter.residual), 2)


def _table(columns: Sequence[str], rows: Sequence[Content]) -> Content:
    """Draw a table whose later rows are folded away. A column is given as `heading.class`."""
    headings = [column.partition(".") for column in columns]

    def part(shown: Sequence[Content]) -> Element:
        head = (tag(f"th.{style}", name, scope="col") for name, _, style in headings)
        body = (tag("tr", row) for row in shown)
        return tag("div.scrolls", tag("table.ratios", tag("thead", tag("tr", head)), tag("tbody", body)))

    rest = rows[_OPEN_ROWS:]
    folded = tag("details", tag("summary", plural(len(rest), "more row")), part(rest)) if rest else None
    return part(rows[:_OPEN_ROWS]), folded


def _number(value: float | None, spec: str = "") -> Element:
    return tag("td.number", "-" if value is None or math.isnan(value) else format(value, spec))


def _reach(ratios: Sequence[float | None]) -> float:
    return max([_LEAST_REACH, *(abs(math.log2(ratio)) for ratio in ratios if ratio is not None and ratio > 0)])


def _against_one(ratio: float | None, reach: float) -> Element:
    """Draw a ratio's bar on a log scale, so that half and twice are equally far."""
    if ratio is None or math.isnan(ratio):
        return tag("td")
    along = math.log2(ratio) / reach / 2 if ratio > 0 else -0.5
    bar = tag("i", style=f"--at:{0.5 + min(along, 0):.1%};--width:{abs(along):.1%}")
    return tag("td", tag("div.gauge.centred", bar, aria_hidden="true"))


def _residual_bar(residual: float) -> Element:
    if math.isnan(residual):
        return tag("td")
    along = min(1, max(0, 1 + math.log10(residual) / _DECADES)) if residual > 0 else 0
    return tag("td", tag("div.gauge", tag("i", style=f"--at:0%;--width:{along:.1%}"), aria_hidden="true"))
