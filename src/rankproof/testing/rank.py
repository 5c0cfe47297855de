"""The program of one rank of a test: joins the group, and has pytest run that one test."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pytest

from rankproof.backends.catalog import open_backend
from rankproof.jobs.lifeline import hold_lifeline
from rankproof.testing.plugin import THIS_RANK, Rank

_LIBRARY_TIMEOUT = 86400.0


@dataclass(frozen=True)
class Ending:
    outcome: str
    """ "passed", "failed", "skipped" or "xfailed"."""
    text: str = ""


def stack_path(folder: Path, rank: int) -> Path:
    """Exists once the rank has joined the group, and holds its traceback after a crash or SIGUSR2."""
    return folder / f"stack-{rank}"


def read_ending(folder: Path, rank: int) -> Ending | None:
    path = folder / f"ending-{rank}"
    return msgspec.json.decode(path.read_bytes(), type=Ending) if path.exists() else None


class _OneTest:
    def __init__(self, name: str, rank: Rank) -> None:
        self.ending = Ending("failed", f"pytest did not find {name} inside the rank: its id must not vary between runs")
        self._name, self._rank = name, rank
        self._ran = False

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[THIS_RANK] = self._rank

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid.partition("::")[2] == self._name]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.ending = Ending("failed", report.longreprtext)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._ran and self.ending.outcome == "failed":
            return
        if report.failed:
            self.ending = Ending("failed", report.longreprtext.encode(errors="backslashreplace").decode())
        elif hasattr(report, "wasxfail"):
            self.ending = Ending("xfailed", report.wasxfail)
        elif report.skipped:
            self.ending = Ending("skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.when == "call":
            self.ending = Ending("passed")
        self._ran |= report.when == "call" or not report.passed


def _run(folder: Path, rank: int, backend_name: str, name: str, *arguments: str) -> Ending:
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
    return test.ending


def main() -> None:
    folder, rank = hold_lifeline()
    try:
        ending = _run(folder, rank, *sys.argv[1:])
    except Exception:
        ending = Ending("failed", traceback.format_exc())
    sys.stdout.flush()
    (draft := folder / f"draft-{rank}").write_bytes(msgspec.json.encode(ending))
    draft.replace(folder / f"ending-{rank}")
    # Leaving now would break the calls of the ranks that still run. The lifeline ends this process.
    while True:
        time.sleep(60)


if __name__ == "__main__":
    main()
