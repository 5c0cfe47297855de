"""Runs one test on real ranks, each in a pytest of its own, and turns their endings into the test's."""

import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest

from rankproof.backends.catalog import CATALOG, installed_backends, require
from rankproof.errors import UsageError, choose
from rankproof.jobs.local import MAX_LOCAL_RANKS, LocalJob
from rankproof.testing.rank import Ending, read_ending, stack_path
from rankproof.units import name_ranks, parse_duration

# After one rank has failed, the others either end soon or are waiting for it.
_SECONDS_AFTER_FAILURE = 3.0
_SECONDS_TO_START = 120.0


def run_on_ranks(item: pytest.Item, n: int = 2, backend: str = "auto", timeout: str | float = 120) -> None:
    """`timeout` counts from when every rank has started."""
    try:
        if not isinstance(n, int) or not 1 <= n <= MAX_LOCAL_RANKS:
            raise UsageError(f"n must be a whole number from 1 to {MAX_LOCAL_RANKS}, not {n!r}")
        name = choose("back end", backend, ["auto", *CATALOG])
        require(name := installed_backends()[0] if name == "auto" else name)
        seconds = parse_duration(timeout)
        with LocalJob(name, n, [sys.executable, "-m", "rankproof.testing.rank", name, *_arguments(item)]) as job:
            endings = _wait(job, seconds)
            job.stop()
            print(*job.new_output(), sep="\n")
    except UsageError as error:
        raise pytest.fail.Exception(f"on_ranks: {error}", pytrace=False) from None
    alike = defaultdict(list)
    for rank, ending in endings.items():
        if ending.outcome == "failed":
            alike[ending.text].append(rank)
    if alike:
        pytest.fail("\n\n".join(f"--- {name_ranks(ranks)} of {n} ---\n{text}" for text, ranks in alike.items()), False)
    for ending in endings.values():
        if ending.outcome != "passed":
            (pytest.skip if ending.outcome == "skipped" else pytest.xfail)(ending.text)


def _arguments(item: pytest.Item) -> list[str]:
    config = item.config
    settings = ["--rootdir", str(config.rootpath), f"--import-mode={config.getoption('importmode')}"]
    settings += ["-c", str(config.inipath)] if config.inipath else []
    return [item.nodeid.partition("::")[2], str(item.path), *settings]


def _wait(job: LocalJob, timeout: float) -> dict[int, Ending]:
    """Ranks that ended by themselves come first, in the order that they did."""
    endings: dict[int, Ending] = {}
    deadline, why = time.monotonic() + _SECONDS_TO_START, "did not start"
    while len(endings) < job.ranks and time.monotonic() < deadline:
        job.watch(0.05)
        if why == "did not start" and all(stack_path(job.folder, rank).exists() for rank in range(job.ranks)):
            deadline, why = time.monotonic() + timeout, f"did not end within {timeout:g} s"
        for rank in (rank for rank in dict.fromkeys([*job.ended, *range(job.ranks)]) if rank not in endings):
            gone = rank in job.ended or job.exit_status(rank) is not None
            if (ending := read_ending(job.folder, rank)) is None and gone:
                ending = Ending("failed", f"the process {job.how_it_ended(rank)}\n{_stack(job.folder, rank)}")
            if ending is not None:
                endings[rank] = ending
                if ending.outcome == "failed" and deadline > time.monotonic() + _SECONDS_AFTER_FAILURE:
                    deadline, why = time.monotonic() + _SECONDS_AFTER_FAILURE, "was left waiting"
    stuck = [rank for rank in range(job.ranks) if rank not in endings]
    for rank in stuck:
        if stack_path(job.folder, rank).exists():
            job.signal(rank, signal.SIGUSR2)
    time.sleep(0.5 * bool(stuck))
    return endings | {rank: Ending("failed", f"{why}\n{_stack(job.folder, rank)}") for rank in stuck}


def _stack(folder: Path, rank: int) -> str:
    """The test's own frames, without those of pytest beneath them."""
    path = stack_path(folder, rank)
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return "\n".join(lines[: next((at for at, line in enumerate(lines) if "_pytest" in line), None)]).strip()
