"""Each rank's host, device and versions, with a value that few ranks hold marked."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from rankproof.report.markup import tag
from rankproof.units import Spans, format_spans

_SHOULD_AGREE = ("plan:", "software:", "variable:")
_OPEN = 16


def draw_roster(roster: Mapping[str, Mapping[str, Spans]]) -> Element:
    everyone = max(sum(map(_count, values.values())) for values in roster.values())
    rows = (_row(fact, values, everyone) for fact, values in roster.items())
    return tag("div.scrolls", tag("table.fields", tag("tbody", rows)))


def _row(fact: str, values: Mapping[str, Spans], everyone: int) -> Element:
    differs = fact.startswith(_SHOULD_AGREE) and (len(values) > 1 or sum(map(_count, values.values())) < everyone)
    items = [
        tag("li", tag("code", value), " ", tag("span.muted", f"on {_name(ranks)}"))
        for value, ranks in sorted(values.items(), key=lambda item: item[1])
    ]
    rest = tag("details", tag("summary", f"{len(items) - _OPEN:,} more"), tag("ul.plain", items[_OPEN:]))
    return tag(
        "tr",
        tag(
            "th", fact.partition(":")[2] or fact, (" ", tag("span.chip", "≠ differs")) if differs else None, scope="row"
        ),
        tag("td", tag("ul.plain", items[:_OPEN]), rest if len(items) > _OPEN else None),
    )


def _count(ranks: Spans) -> int:
    return sum(stop - start for start, stop in ranks)


def _name(ranks: Spans) -> str:
    """Name every rank, where `name_ranks` would cut the list short: this is where one looks a rank up."""
    return f"{'rank' if _count(ranks) == 1 else 'ranks'} {format_spans(ranks)}"
