"""The checker, for Python callers and for the command."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from rankproof.contracts.calling.outcome import CallerError
from rankproof.contracts.catalogue import CONTRACTS
from rankproof.contracts.check import examine
from rankproof.contracts.contract import Contract
from rankproof.contracts.record import make_record
from rankproof.contracts.verdict import conclude, conclude_own_failure
from rankproof.errors import UsageError, choose
from rankproof.model.contract import ContractReport, RecordReport
from rankproof.progress import Progress
from rankproof.units import parse_duration

DEFAULT_TIMEOUT = 5


def check_contract(
    name: str,
    function: Callable[..., Any] | str,
    *,
    strict: bool = False,
    seed: int = 0,
    timeout: float | str = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
) -> ContractReport:
    """Check a function against the contract `name`. `timeout` bounds each call.

    A callable runs in this process. "module:function" runs in a process of its own, where a crash is a finding too.
    """
    # Not at the top: the worker process loads this package, and then runs its own module as a program.
    from rankproof.contracts.calling.process import ProcessCaller
    from rankproof.contracts.calling.thread import ThreadCaller

    contract, seconds = _contract(name), parse_duration(timeout)
    if not isinstance(function, str) and not callable(function):
        raise UsageError(f"function must be a callable or 'module:function', not {function!r}")
    label = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    progress = progress or Progress()
    try:
        with ProcessCaller(function) if isinstance(function, str) else nullcontext(ThreadCaller(function)) as caller:
            found = examine(contract, caller, strict=strict, seed=seed, timeout=seconds, progress=progress)
    except CallerError as failure:
        return conclude_own_failure(contract, label, failure.error, strict=strict, seed=seed)
    printed = isinstance(caller, ProcessCaller) and caller.printed
    return conclude(contract, label, found, strict=strict, seed=seed, printed=printed)


def assert_contract(
    name: str,
    function: Callable[..., Any] | str,
    *,
    strict: bool = False,
    seed: int = 0,
    timeout: float | str = DEFAULT_TIMEOUT,
) -> None:
    """`check_contract` for a test: raises AssertionError, with the findings, unless the function passes."""
    __tracebackhide__ = True
    report = check_contract(name, function, strict=strict, seed=seed, timeout=timeout)
    for warning in report.warnings:
        warnings.warn(f"{warning.summary} ({warning.details[-1]})", stacklevel=2)
    if report.verdict != "pass":
        lines = [line for each in report.findings for line in (f"{each.kind}: {each.summary}", *each.details)]
        raise AssertionError("\n  ".join((report.summary, *(lines or report.notes))))


def case_record(name: str) -> RecordReport:
    """The contract's rule and root cause, with two wrong implementations and the repair, each run now."""
    return make_record(_contract(name))


def _contract(name: str) -> Contract:
    return CONTRACTS[choose("contract", name, CONTRACTS)]
