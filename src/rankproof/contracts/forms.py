"""Finds the form in which a function takes its values: Python numbers, or the arrays of some library.

Nothing is inferred from names or annotations. A function that raises or returns None on the contract's first case,
given as Python numbers, is given the same case in each other form, and what it accepts and returns decides.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from rankproof.contracts.calling.arrays import LIBRARIES, ArrayArgs, ArrayLibrary
from rankproof.contracts.calling.outcome import Caller, Outcome
from rankproof.contracts.contract import Args, ArrayLayout, Contract

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LARGEST_EXACT_INTEGER = 1 << 24


@dataclass(frozen=True)
class ArrayForm:
    """A layout of one library's arrays. They are float32, the one floating type that all have on every device."""

    library: ArrayLibrary
    layout: ArrayLayout

    def __str__(self) -> str:
        return self.layout.description.format(f"float32 {self.library.noun}")


@dataclass(frozen=True)
class ArrayCaller:
    """A `Caller` that takes plain arguments, and hands them to the function in an array form."""

    caller: Caller
    form: ArrayForm
    may_import: bool = True

    def call(self, args: Args, timeout: float) -> Outcome:
        marked = ArrayArgs(self.form.layout.mark(args), self.form.library, may_import=self.may_import)
        outcome = self.caller.call(marked, timeout)
        return replace(outcome, value=_unboxed(outcome.value)) if self.form.layout.boxed else outcome


def answers_rightly(contract: Contract, outcome: Outcome) -> bool:
    """Whether a call on the contract's first case, in an array form, gave the right result."""
    probe = contract.cases[0]
    return outcome.ending == "returned" and at_float32(contract).agree(probe.args, outcome.value, probe.expected)


def find_form(
    contract: Contract, caller: Caller, timeout: float, *, may_import: bool
) -> tuple[ArrayForm | None, dict[ArrayForm, Outcome]]:
    """The array form that suits a function best, if it returns in any, and what came of each form that was tried.

    One library often takes another's arrays. So a right answer counts first, and then one in the library's own arrays.
    The libraries that the function's process has loaded go first, since importing one takes seconds.
    """
    probe = contract.cases[0]
    tried: dict[ArrayForm, Outcome] = {}
    scores: dict[ArrayForm, tuple[bool, bool]] = {}
    for importing in (False, True) if may_import else (False,):
        for library, layout in product(LIBRARIES, contract.array_layouts):
            form = ArrayForm(library, layout)
            if form in tried:
                continue
            outcome = ArrayCaller(caller, form, importing).call(probe.args, timeout)
            if outcome.ending == "not called":
                continue
            tried[form] = outcome
            if outcome.ending == "returned":
                scores[form] = answers_rightly(contract, outcome), outcome.library in (None, library)
                if all(scores[form]):
                    return form, tried
            elif outcome.lost and not importing:
                # It took the arrays, and then hung or crashed. While importing, that could be the library's doing.
                return form, tried
        if scores:
            break
    return max(scores, key=scores.__getitem__, default=None), tried


def at_float32(contract: Contract) -> Contract:
    """The contract, comparing results to the precision of float32."""

    def agree(args: Args, actual: Any, expected: Any) -> bool:
        # A contract allows float32's rounding error to a result that is a float32.
        return contract.agree(args, _rounded(actual), _rounded(expected))

    return replace(contract, agree=agree)


def fits_float32(value: Any) -> bool:
    """Whether float32 holds each integer of an input exactly, and each float without overflow."""
    if isinstance(value, list):
        return all(map(fits_float32, value))
    if isinstance(value, int):
        return abs(value) <= _LARGEST_EXACT_INTEGER
    return not isinstance(value, float) or abs(value) <= _LARGEST_FLOAT32


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(np.float32(value)) if type(value) is float and abs(value) <= _LARGEST_FLOAT32 else value


def _unboxed(value: Any) -> Any:
    """A result with each list of one number replaced by that number."""
    if not isinstance(value, list):
        return value
    if len(value) == 1 and not isinstance(value[0], list):
        return value[0]
    return [_unboxed(item) for item in value]
