"""Runs one test on real ranks, each in a pytest of its own, and turns their results into the test's."""

import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from rankproof.backends.catalog import choose_backend, local_backend
from rankproof.backends.launch import launch_ranks
from rankproof.errors import UsageError
from rankproof.jobs.supervisor import MAX_LOCAL_RANKS, Ended, Message, Printed, Supervisor
from rankproof.testing.rank import RankResult, stack_path
from rankproof.units import name_ranks, parse_duration

# Not by -m, under which a result's class would be pickled as that of __main__.
_RANK_PROGRAM = (sys.executable, "-c", "from rankproof.testing.rank import main; main()")
# After one rank has failed, the others either end soon or are waiting for it.
_SECONDS_AFTER_FAILURE = 3.0
_SECONDS_TO_START = 120.0
_SECONDS_TO_DUMP_STACKS = 0.5


def run_on_ranks(item: pytest.Item, n: int = 2, backend: str = "auto", timeout: str | float = 120) -> None:
    """Run the test, and fail, skip or xfail as its ranks did. `timeout` counts from when every rank has started."""
    try:
        if not isinstance(n, int) or not 1 <= n <= MAX_LOCAL_RANKS:
            raise UsageError(f"n must be a whole number from 1 to {MAX_LOCAL_RANKS}, not {n!r}")
        name, seconds = local_backend(choose_backend(str(backend))), parse_duration(timeout, "timeout")
        with Supervisor() as job:
            launch_ranks(job, name, n, [*_RANK_PROGRAM, str(job.folder), name, *_arguments(item)])
            results = _wait(job, n, seconds)
    except UsageError as error:
        raise pytest.fail.Exception(f"on_ranks: {error}", pytrace=False) from None
    alike = defaultdict(list)
    for rank, result in results.items():
        if result.outcome == "failed":
            alike[result.text].append(rank)
    if alike:
        pytest.fail("\n\n".join(f"--- {name_ranks(ranks)} of {n} ---\n{text}" for text, ranks in alike.items()), False)
    for result in results.values():
        if result.outcome != "passed":
            (pytest.skip if result.outcome == "skipped" else pytest.xfail)(result.text)


def _arguments(item: pytest.Item) -> list[str]:
    config = item.config
    settings = ["--rootdir", str(config.rootpath), f"--import-mode={config.getoption('importmode')}"]
    settings += ["-c", str(config.inipath)] if config.inipath else []
    return [item.nodeid.partition("::")[2], str(item.path), *settings]


def _wait(job: Supervisor, ranks: int, timeout: float) -> dict[int, RankResult]:
    """Each rank's result. Those that ended by themselves come first, in the order that they did."""
    results: dict[int, RankResult] = {}
    stacks = [stack_path(job.folder, rank) for rank in range(ranks)]
    deadline, why, starting = _SECONDS_TO_START, "did not start", True
    while len(results) < ranks and job.clock.now < deadline:
        _collect(job, results)
        now = job.clock.now
        if any(result.outcome == "failed" for result in results.values()):
            if deadline > now + _SECONDS_AFTER_FAILURE:
                deadline, why = now + _SECONDS_AFTER_FAILURE, "was left waiting"
        elif starting and all(map(Path.exists, stacks)):
            deadline, why, starting = now + timeout, f"did not end within {timeout:g} s", False
    stuck = [rank for rank in range(ranks) if rank not in results]
    for rank in stuck:
        if stacks[rank].exists():
            job.signal(rank, signal.SIGUSR2)
    deadline = job.clock.now + _SECONDS_TO_DUMP_STACKS
    while stuck and job.clock.now < deadline:
        _collect(job, {})
    job.stop()
    _collect(job, dict.fromkeys(range(ranks), RankResult("failed")))
    return results | {rank: RankResult("failed", f"{why}\n{_own_frames(stacks[rank])}") for rank in stuck}


def _collect(job: Supervisor, results: dict[int, RankResult]) -> None:
    """Add the results that have come, and pass the ranks' output on to pytest's capture."""
    for event in job.poll():
        match event:
            case Printed():
                print(event.text)
            case Message(rank, result):
                results[rank] = result
            case Ended(rank) if rank not in results:
                frames = _own_frames(stack_path(job.folder, rank))
                results[rank] = RankResult("failed", f"the process {job.how_it_ended(rank)}\n{frames}")


def _own_frames(stack: Path) -> str:
    """The test's frames in a rank's traceback, without those of pytest beneath them."""
    lines = stack.read_text(errors="replace").splitlines() if stack.exists() else []
    return "\n".join(lines[: next((at for at, line in enumerate(lines) if "_pytest" in line), None)]).strip()
