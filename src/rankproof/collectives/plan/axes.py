"""The axes that `deep` varies for one op, and which of their combinations the back end takes.

The axes fall into four factors that hardly constrain each other: data, form, place and emptiness. Each factor is small
enough to list in full, although their product is not.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.options import Options
from rankproof.model.cases import DTYPES, LAYOUTS, REDUCING_OPS, REDUCTIONS, ROOTED_OPS, Case

Setting = tuple[str, Any]
"""A field of `Case`, and its value."""
Row = tuple[Setting, ...]
"""Settings for some fields or for all, always in the order of the factors. A count of 1 stands for any but 0."""

_FORM = ("input_layout", "output_layout", "api", "mode", "in_place", "uneven")
_MOST_ROOTS = 16


@dataclass(frozen=True)
class Space:
    """All the cases of one op, as a product of factors, and the test of which ones the back end takes."""

    op: str
    factors: tuple[list[Row], ...]
    """Data, forms, places and emptiness, each with its plainest first."""
    accepts: Callable[[Case], bool]

    def case(self, row: Iterable[Setting]) -> Case:
        return _case(self.op, row)

    def allows(self, row: Row) -> bool:
        return self.accepts(self.case(row))


def explore(op: str, options: Options, capabilities: Capabilities, accepts: Callable[[Case], bool]) -> Space | None:
    """An op's space, without the rows that the back end never takes. None if it takes no case of this op."""
    forms, data = all_forms(op, capabilities), all_data(op, options)
    places = _places(op, capabilities.size)

    def taken(rows: list[Row], company: list[Row]) -> list[Row]:
        return [row for row in rows if any(accepts(_case(op, (*row, *other))) for other in company)]

    # A forced algorithm may rule out the plain form, and a form may suit only integers or only floats.
    data = taken(data, [form for form in forms if (form[:2], form[-2:]) == (forms[0][:2], forms[0][-2:])])
    families = {DTYPES[dict(row)["dtype"]].is_integer: row for row in reversed(data)}
    forms = taken(forms, list(families.values()))
    if not forms:
        return None
    # Some places are reached by one API alone, as NCCL's distant peers are by a batch.
    plainest = {dict(form)["api"]: form for form in reversed(forms)}
    places = taken(places, [(*row, *form) for row in families.values() for form in reversed(plainest.values())])
    return Space(op, (data, forms, places, [(("count", 1),), (("count", 0),)]), accepts)


def all_data(op: str, options: Options) -> list[Row]:
    """Every combination of dtype, reduction and values."""
    rows: list[Row] = []
    for dtype in (DTYPES[name] for name in options.dtypes or DTYPES):
        reductions = [name for name in options.reductions or REDUCTIONS if name in dtype.reductions]
        for reduction in reductions if op in REDUCING_OPS else [None]:
            for values in dtype.value_ranges(reduction):
                rows.append((("dtype", dtype.name), ("reduce", reduction), ("values", values)))
    return rows


def all_forms(op: str, capabilities: Capabilities) -> list[Row]:
    """Every combination of layouts, API, mode, in place and uneven."""
    choices = product(LAYOUTS, LAYOUTS, capabilities.apis(op), capabilities.modes(op), (False, True), (False, True))
    return [tuple(zip(_FORM, values, strict=True)) for values in choices]


def join(parts: Iterable[Row]) -> Row:
    return tuple(chain.from_iterable(parts))


def _case(op: str, row: Iterable[Setting]) -> Case:
    return Case(op, **({"count": 1} | dict(row)))  # type: ignore[arg-type]


def _places(op: str, world: int) -> list[Row]:
    """The groups and roots to try."""
    ranks = tuple(range(world))
    # Reversed, rotated, without rank 0, a backward pair, and with gaps.
    groups = dict.fromkeys([ranks[::-1], (*ranks[1:], 0), ranks[1:], (world - 1, 0), ranks[::2]])
    rows: list[Row] = []
    for group in (None, *(group for group in groups if len(group) > 1)):
        size = world if group is None else len(group)
        roots = range(size if op in ROOTED_OPS else size - 1 if op == "send_recv" else 1)
        ends = sorted({*roots[: _MOST_ROOTS // 2], *roots[-_MOST_ROOTS // 2 :]})
        rows += [(("group", group), ("root", root)) for root in ends]
    return rows
