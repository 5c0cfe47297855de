"""The program of one rank of a test: joins the group, and has pytest run that one test."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from rankproof.backends.catalog import open_backend
from rankproof.jobs.lifeline import hold_lifeline, own_rank
from rankproof.testing.this_rank import THIS_RANK, Rank

_LIBRARY_TIMEOUT = 86400.0


@dataclass(frozen=True)
class RankResult:
    outcome: Literal["passed", "failed", "skipped", "xfailed"]
    text: str = ""


def stack_path(folder: Path, rank: int) -> Path:
    """A file that exists once the rank has joined the group, and holds its traceback after a crash or SIGUSR2."""
    return folder / f"stack-{rank}"


class _OneTest:
    """A pytest plugin that selects one test, and keeps its result."""

    def __init__(self, name: str, rank: Rank) -> None:
        self.result = RankResult(
            "failed", f"pytest did not find {name} inside the rank: its id must not vary between runs"
        )
        self._name, self._rank = name, rank
        self._ran = False

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[THIS_RANK] = self._rank

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid.partition("::")[2] == self._name]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.result = RankResult("failed", report.longreprtext)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._ran and self.result.outcome == "failed":
            return
        if report.failed:
            self.result = RankResult("failed", report.longreprtext.encode(errors="backslashreplace").decode())
        elif hasattr(report, "wasxfail"):
            self.result = RankResult("xfailed", report.wasxfail)
        elif report.skipped:
            self.result = RankResult("skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            self.result = RankResult("passed")
        self._ran |= report.when == "call" or not report.passed


def _run(folder: Path, rank: int, backend_name: str, name: str, *arguments: str) -> RankResult:
    backend = open_backend(backend_name, _LIBRARY_TIMEOUT)
    stack = os.open(stack_path(folder, rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
    test = _OneTest(name, Rank(backend.rank, backend.size, backend_name))
    # The outer pytest has applied the user's own options: here they would select, parallelise or report twice.
    os.environ.pop("PYTEST_ADDOPTS", None)
    quiet = ["-o", "addopts=", "-p", "no:cacheprovider", "-p", "no:faulthandler", "-s", "-qq", "--no-summary"]
    known = ["-p", "no:rankproof", "-p", "rankproof.testing.plugin"]
    pytest.main([*arguments, *quiet, *known, "--tb=short", f"--basetemp={folder}/tmp-{rank}"], [test])
    return test.result


def main() -> None:
    lifeline = hold_lifeline()
    try:
        result = _run(Path(sys.argv[1]), own_rank(), *sys.argv[2:])
    except Exception:
        result = RankResult("failed", traceback.format_exc())
    sys.stdout.flush()
    lifeline.send(result)
    # Leaving now would break the calls of the ranks that still run. The supervisor ends this process.
    threading.Event().wait()
