"""Draws what any command may hold: its tables, and the fields that no other part of the page knows."""

import json
import re
from collections.abc import Collection, Sequence
from xml.etree.ElementTree import Element

from rankproof.model.report import Table
from rankproof.report.markup import Content, Multiline, tag
from rankproof.report.stored import Document
from rankproof.units import plural

# These two choose only how a cell looks.
_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?%?|-|", re.IGNORECASE)
_FAILED = re.compile(r"(FAIL|failed)\b")
_OPEN_ROWS, _OPEN_ITEMS = 4, 32
_MOST_COLUMNS = 24
_CODE_FIELDS = ("source",)


def draw_table(table: Table) -> Element:
    width = max([len(table.columns), *map(len, table.rows)])
    numeric = [all(_NUMBER.fullmatch(row[at]) for row in table.rows if at < len(row)) for at in range(width)]
    rows = [[tag("b.failed", cell) if _FAILED.match(cell) else cell for cell in row] for row in table.rows]
    return _table(table.columns, rows, numeric)


def draw_other_fields(document: Document, drawn: Collection[str]) -> Element | None:
    """Draw a document's fields, but those named in `drawn`, as they are stored."""
    rows = [
        tag("tr", tag("th", name.replace("_", " "), scope="row"), tag("td", _field(name, value)))
        for name, value in document.items()
        if name not in drawn
    ]
    return tag("table.fields", tag("tbody", rows)) if rows else None


def _table(columns: Sequence[str], rows: Sequence[Sequence[Content]], numeric: Sequence[bool]) -> Element:
    styles = ["number" if is_numeric else "" for is_numeric in numeric]
    head = (tag(f"th.{styles[at]}", name, scope="col") for at, name in enumerate(columns))
    body = (tag("tr", (tag(f"td.{styles[at]}", cell) for at, cell in enumerate(row))) for row in rows)
    return tag("div.scrolls", tag("table", tag("thead", tag("tr", head)), tag("tbody", body)))


def _field(name: str, value: object) -> Content:
    """Draw a field's value. Only source code keeps its line breaks."""
    return Multiline(value) if name in _CODE_FIELDS and isinstance(value, str) and value else _value(value)


def _value(value: object) -> Content:
    if value in (None, "", [], {}):
        return tag("span.muted", "none")
    if isinstance(value, dict):
        return draw_other_fields(value, ())
    if not isinstance(value, list):
        return _scalar(value)
    if all(_is_short(item) for item in value):
        line = ", ".join(map(_scalar, value))
        return line if len(value) <= _OPEN_ITEMS else tag("details", tag("summary", plural(len(value), "item")), line)
    if any(isinstance(item, list) for item in value):
        return tag("code", json.dumps(value, ensure_ascii=False))
    columns = list(dict.fromkeys(name for item in value if isinstance(item, dict) for name in item))
    if all(isinstance(item, dict) for item in value) and len(columns) <= _MOST_COLUMNS:
        numeric = [all(type(item.get(name)) in (int, float, type(None)) for item in value) for name in columns]
        rows = [[_field(name, item.get(name)) for name in columns] for item in value]
        drawn = _table([name.replace("_", " ") for name in columns], rows, numeric)
    else:
        drawn = tag("ul.plain", (tag("li", _value(item)) for item in value))
    return drawn if len(value) <= _OPEN_ROWS else tag("details", tag("summary", plural(len(value), "row")), drawn)


def _is_short(value: object) -> bool:
    """Whether it reads well in a list with commas: a number or a word."""
    return not isinstance(value, dict | list) and not (isinstance(value, str) and " " in value)


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)
