"""Phrases that several findings share."""

import glob
import shlex
from collections.abc import Iterable, Sequence
from itertools import takewhile

from rankproof.gradients.checks.steps import ParameterCopies

DIFFERENTIABLE_GATHER = "use a differentiable gather, such as `torch.distributed.nn.all_gather`"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{100 * fraction:.2g}%"


def distinct(sites: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site for site in sites if site))


def private_hint(parameters: Sequence[ParameterCopies]) -> tuple[str, ...]:
    """The line that names `--private`, if it is only a guess that some of these are replicas."""
    names = [held.holding.copies[0].name for held in parameters if held.holding.relation.is_guess]
    if not names:
        return ()
    columns = zip(*(name.split(".") for name in names), strict=False)
    common = ".".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
    pattern = shlex.quote(glob.escape(common or names[0]))
    return (f"if each rank is meant to have its own, say so with --private {pattern}",)
