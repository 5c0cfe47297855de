"""Draws what any command may hold: its tables, and the fields that no other part of the page knows."""

import re
from collections.abc import Collection, Sequence
from xml.etree.ElementTree import Element

from rankproof.findings import Table
from rankproof.report.markup import Content, tag
from rankproof.report.stored import Document
from rankproof.units import plural

_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?%?|-|", re.IGNORECASE)
_OPEN_ROWS = 12
_MOST_COLUMNS = 24


def draw_table(table: Table) -> Element:
    width = max([len(table.columns), *map(len, table.rows)])
    numeric = [all(_NUMBER.fullmatch(row[at]) for row in table.rows if at < len(row)) for at in range(width)]
    return _table(table.columns, table.rows, numeric)


def draw_other_fields(document: Document, drawn: Collection[str]) -> Element | None:
    rows = [
        tag("tr", tag("th", name.replace("_", " "), scope="row"), tag("td", _value(value)))
        for name, value in document.items()
        if name not in drawn and value not in (None, "", [], {})
    ]
    return tag("table.fields", tag("tbody", rows)) if rows else None


def _table(columns: Sequence[str], rows: Sequence[Sequence[Content]], numeric: Sequence[bool]) -> Element:
    head = (tag(f"th.{'number' * numeric[at]}", name, scope="col") for at, name in enumerate(columns))
    body = (tag("tr", (tag(f"td.{'number' * numeric[at]}", cell) for at, cell in enumerate(row))) for row in rows)
    return tag("div.scrolls", tag("table", tag("thead", tag("tr", head)), tag("tbody", body)))


def _value(value: object) -> Content:
    if isinstance(value, dict):
        return draw_other_fields(value, ())
    if not isinstance(value, list):
        return _scalar(value)
    if all(_is_short(each) for each in value):
        return ", ".join(map(_scalar, value))
    columns = list(dict.fromkeys(name for each in value if isinstance(each, dict) for name in each))
    if all(isinstance(each, dict) for each in value) and len(columns) <= _MOST_COLUMNS:
        numeric = [all(type(each.get(name)) in (int, float, type(None)) for each in value) for name in columns]
        rows = [[_value(each.get(name)) for name in columns] for each in value]
        drawn = _table([name.replace("_", " ") for name in columns], rows, numeric)
    else:
        drawn = tag("ul.plain", (tag("li", _value(each)) for each in value))
    return drawn if len(value) <= _OPEN_ROWS else tag("details", tag("summary", plural(len(value), "row")), drawn)


def _is_short(value: object) -> bool:
    """Whether it reads well in a list with commas: a number, a word, or a list of numbers."""
    if isinstance(value, list):
        return all(isinstance(each, int | float) for each in value)
    return not isinstance(value, dict) and not (isinstance(value, str) and " " in value)


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else str(value)
