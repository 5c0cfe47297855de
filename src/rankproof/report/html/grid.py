"""A sweep's cases as a grid of op by size, with the library's documented switches marked."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from rankproof.model.sweep import Cell
from rankproof.report.markup import Multiline, tag
from rankproof.text import printable
from rankproof.units import GIB, KIB, MIB, rough_size


def draw_grid(cells: Sequence[Cell]) -> Element:
    sizes = sorted({cell.size for cell in cells})
    by_place = {(cell.op, cell.size): cell for cell in cells}
    switched = sorted({cell.size for cell in cells if cell.switches})
    numbers = {size: str(number) for number, size in enumerate(switched, start=1)}
    head = tag(
        "tr",
        tag("th", "bytes, from", scope="col"),
        (
            tag("th", tag("b.pin", numbers[size]) if size in numbers else None, _short(size), scope="col")
            for size in sizes
        ),
    )
    rows = (
        tag("tr", tag("th", op, scope="row"), (_cell(by_place.get((op, size))) for size in sizes))
        for op in dict.fromkeys(cell.op for cell in cells)
    )
    switches = (tag("li", tag("b.pin", numbers[size]), " ", _name_switches(cells, size)) for size in switched)
    return tag(
        "div",
        tag("div.scrolls", tag("table.grid", tag("thead", head), tag("tbody", rows))),
        tag(
            "p.legend",
            tag("span", tag("i.key.pass", "✓"), "all passed"),
            tag("span", tag("i.key.fail", "✕"), "some failed"),
            tag("span", tag("i.key.unsupported", "/"), "unsupported"),
            tag("span", tag("i.key.untested"), "not run"),
            tag("span", tag("i.key.untested.switch"), "a documented switch lies here") if switched else None,
        ),
        tag("ol.switches", switches) if switched else None,
    )


def _short(size: int) -> str:
    for letter, unit in (("G", GIB), ("M", MIB), ("K", KIB)):
        if size >= unit and not size % unit:
            return f"{size // unit}{letter}"
    return str(size)


def _cell(cell: Cell | None) -> Element:
    if cell is None or not (cell.passed or cell.failed or cell.unsupported):
        return tag("td.untested", title="not run")
    state, mark = ("fail", "✕") if cell.failed else ("pass", "✓") if cell.passed else ("unsupported", "/")
    sizes = f"{rough_size(cell.size)} to under {rough_size(2 * cell.size)}" if cell.size > 1 else f"{cell.size} B"
    lines = (f"{cell.op}, {sizes}: {cell.counts.describe()}", *(f"switch at {name}" for name in cell.switches))
    style = f"{state}.switch" if cell.switches else state
    return tag(f"td.{style}", mark, title=Multiline("\n".join(map(printable, lines))))


def _name_switches(cells: Sequence[Cell], size: int) -> str:
    here = [cell for cell in cells if cell.size == size]
    ops: dict[str, list[str]] = {}
    for cell in here:
        for name in dict.fromkeys(cell.switches):
            ops.setdefault(name, []).append(cell.op)
    return "; ".join(name if len(held) == len(here) else f"{name}, in {', '.join(held)}" for name, held in ops.items())
