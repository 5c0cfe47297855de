"""The contract checker's public functions, which the command uses too."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral, Real
from typing import Any

from rankproof.contracts.calling.outcome import CallerError
from rankproof.contracts.catalog import CONTRACTS
from rankproof.contracts.check import run_contract
from rankproof.contracts.contract import Contract
from rankproof.contracts.record import make_record
from rankproof.contracts.verdict import ONLY_STRICT, conclude, conclude_own_failure
from rankproof.errors import UsageError, choose
from rankproof.model.contract import ContractReport, RecordReport
from rankproof.model.report import finding_lines
from rankproof.progress import Progress
from rankproof.typechecks import as_flag, as_progress, brief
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
    A function that raises on Python numbers is given the arrays of numpy, torch, MLX or JAX. One that takes none of
    these, or has the wrong signature, raises `UsageError`.
    """
    # Not at the top: the worker process loads this package, and then runs its own module as a program.
    from rankproof.contracts.calling.process import ProcessCaller
    from rankproof.contracts.calling.thread import ThreadCaller

    contract, strict, progress = _contract(name), as_flag(strict, "strict"), as_progress(progress)
    seed, seconds = _as_seed(seed), _as_seconds(timeout)
    if not isinstance(function, str) and not callable(function):
        raise UsageError(f"function must be a callable or 'module:function', not {brief(function)}")
    label = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    try:
        with ProcessCaller(function) if isinstance(function, str) else nullcontext(ThreadCaller(function)) as caller:
            run = run_contract(contract, caller, strict=strict, seed=seed, timeout=seconds, progress=progress)
    except CallerError as failure:
        return conclude_own_failure(contract, label, failure.error, strict=strict, seed=seed)
    printed = isinstance(caller, ProcessCaller) and caller.printed
    return conclude(contract, label, run, strict=strict, seed=seed, printed=printed)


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
        warnings.warn(f"{warning.summary} ({ONLY_STRICT})", stacklevel=2)
    if report.verdict != "pass":
        lines = [line for finding in report.findings for line in finding_lines(finding)]
        raise AssertionError("\n  ".join((report.summary, *(lines or report.notes))))


def case_record(name: str) -> RecordReport:
    """The contract's rule and root cause, with two wrong implementations and the repair, each run now."""
    return make_record(_contract(name))


def _as_seed(seed: object) -> int:
    if not isinstance(seed, Integral) or isinstance(seed, bool):
        raise UsageError(f"seed must be a whole number, not {brief(seed)}")
    return int(seed)


def _as_seconds(timeout: float | str) -> float:
    if not isinstance(timeout, Real | str):
        raise UsageError(f"timeout must be a number of seconds, or a string such as '30s', not {brief(timeout)}")
    return parse_duration(timeout)


def _contract(name: object) -> Contract:
    if not isinstance(name, str):
        raise UsageError(f"name must be one of {', '.join(CONTRACTS)}, not {brief(name)}")
    return CONTRACTS[choose("contract", name, CONTRACTS)]
