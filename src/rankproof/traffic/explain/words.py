"""The phrases that the findings share."""

from collections.abc import Iterable
from typing import Any

from rankproof.model.guard import GuardFinding, GuardKind
from rankproof.model.sweep import Blame
from rankproof.traffic.checks.calls import CallForm
from rankproof.traffic.checks.digests import number_type
from rankproof.units import exact_size


def describe_form(form: CallForm) -> str:
    """Such as `all_reduce sum of float32 x 1024`."""
    words = f"{form.op} {form.reduction}".strip()
    if number := number_type(form.dtype):
        return f"{words} of {form.dtype} x {form.size // number.dtype.itemsize}"
    return f"{words} of {exact_size(form.size)}" if form.size else words


def describe_moment(step: int, number: int) -> str:
    """When a call was made. `number` counts from 0."""
    return f"in step {step}" if step else f"in call {number + 1:,} of its group"


def distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, items)))


def guard_finding(
    kind: GuardKind, subject: str, summary: str, blame: Blame, *details: str, **facts: Any
) -> GuardFinding:
    """A finding that leads with who is at fault, or if that is not decided, with `subject`."""
    return GuardFinding(
        kind=kind,
        title=blame.headline or subject,
        summary=summary,
        details=(*details, *blame.lines),
        blame=blame,
        **facts,
    )
