"""Which of a failing case's unusual features matter: its layouts, call form, group or values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from rankproof.collectives.diagnose.causes import PLAIN, varied_axes
from rankproof.model.cases import LAYOUTS, Case

Fails = Callable[[Iterable[Case]], dict[Case, bool]]
"""Tries each case. It leaves out those that the library cannot make."""

_GAPPED = frozenset({"strided", "column"})
_VALUES = {
    "full": "values that span the type's whole range",
    "subnormal": "subnormal values",
    "infinite": "infinite values",
    "special": "special bit patterns",
    "runs": "long runs of one value",
    "zeros": "nothing but zeros",
}


@dataclass(frozen=True)
class Condition:
    """The fault needs this axis to have one of these values."""

    axis: str
    values: tuple[object, ...]

    def holds(self, case: Case) -> bool:
        # In place, the one buffer has the input's layout.
        axis = "input_layout" if case.in_place and self.axis == "output_layout" else self.axis
        return getattr(case, axis) in self.values or (self.axis == "group" and case.group is not None)

    def words(self) -> str:
        """The condition as it follows "only" in a finding."""
        listed = " or ".join(map(str, self.values))
        if self.axis.endswith("_layout"):
            side = self.axis.removesuffix("_layout")
            gapped = _GAPPED.issubset(self.values) and _GAPPED.union(["transposed"]).issuperset(self.values)
            return f"when the {side} is {f'not contiguous ({listed})' if gapped else listed}"
        return {
            "group": f"in a group such as {list(self.values[0]) if isinstance(self.values[0], tuple) else ''}",
            "values": f"with {' or '.join(_VALUES.get(str(value), f'{value} values') for value in self.values)}",
            "in_place": "in place",
            "uneven": "with uneven pieces",
            "api": f"through the {listed} API",
            "mode": f"when the call is {listed}",
        }[self.axis]


def simplify(fails: Fails, case: Case, relatives: list[Case]) -> tuple[Case, list[Condition]]:
    """The case without the features that the fault does not need, and a condition for each one that it does."""
    needed: set[str] = set()
    # Again after each success, because one feature may only be removable once another has gone.
    progress = True
    while progress:
        progress = False
        for axis in varied_axes(case):
            plainer = _with(case, axis, getattr(PLAIN, axis))
            verdict = fails([plainer]).get(plainer)
            if verdict:
                case, progress = plainer, True
            needed = needed | {axis} if verdict is False else needed - {axis}
    return case, [_condition(fails, case, axis, relatives) for axis in varied_axes(case) if axis in needed]


def _with(case: Case, axis: str, value: object) -> Case:
    changed = replace(case, **{axis: value})  # type: ignore[arg-type]
    return replace(changed, root=0) if axis == "group" and case.op == "send_recv" else changed


def _condition(fails: Fails, case: Case, axis: str, relatives: list[Case]) -> Condition:
    """Try the other values of an axis that the fault needs, to find all those with which it shows."""
    mine = getattr(case, axis)
    if axis == "group":
        return Condition(axis, (mine,))
    values = LAYOUTS if axis.endswith("_layout") else sorted({getattr(relative, axis) for relative in relatives})
    # A count with small factors too, since a matrix of a prime count is a plain row.
    counts = (case.count, (case.count // 6 + 2) * 6)
    others = [value for value in values if value not in (mine, getattr(PLAIN, axis))]
    tried = fails(_with(replace(case, count=count), axis, value) for value in others for count in counts)
    serving = {mine} | {getattr(other, axis) for other, failed in tried.items() if failed}
    return Condition(axis, tuple(value for value in dict.fromkeys([*values, mine]) if value in serving))
