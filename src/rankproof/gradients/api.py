"""Runs a script under watch, and judges it."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path

from rankproof.errors import UsageError
from rankproof.gradients.checks.conclude import Replayer, conclude
from rankproof.gradients.checks.faults import unjudged_report, unstarted_report
from rankproof.gradients.job.follow import follow
from rankproof.gradients.options import Options
from rankproof.gradients.records import Fault, Halt, Trace
from rankproof.gradients.releases import require_torch
from rankproof.jobs.joining import SECONDS_TO_REPORT, JoinError
from rankproof.jobs.launchers import Launcher, find_launcher, share_rank_with_torch
from rankproof.jobs.memory import available_memory
from rankproof.jobs.signals import catch_interrupts
from rankproof.progress import Progress
from rankproof.units import rough_size

__all__ = ["Options", "check_script"]

# One process must hold the weights, the gradients, Adam's two moments and the joined batch's activations.
_MODEL_COPIES = 8


def check_script(options: Options, progress: Progress) -> int:
    """Gives the report to `progress.finish` on rank 0, and returns the exit status on every rank.

    The ranks are forks of this process, so it must not have computed with torch.
    """
    launcher = find_launcher()
    if launcher is not None and launcher.size == 1 and options.ranks not in (None, 1):
        launcher = None
    if launcher is not None and (reason := launcher.contradiction(options.ranks, launcher.size)):
        raise UsageError(reason)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    require_torch()
    import_module("torch._dynamo")  # Every optimizer imports it, which takes as long as torch itself.
    with tempfile.TemporaryDirectory(prefix="rankproof-") as name, catch_interrupts() as interrupted:
        run = _Run(options, progress, Path(name), interrupted)
        return run.local() if launcher is None else run.joined(launcher)


class _Run:
    def __init__(self, options: Options, progress: Progress, folder: Path, interrupted: Callable[[], int]) -> None:
        self._options, self._progress, self._folder, self._interrupted = options, progress, folder, interrupted
        self._room = min(available_memory(), shutil.disk_usage(folder).free) // _MODEL_COPIES
        self._no_replay = "" if options.replay else "--no-replay was given"
        self._started = time.monotonic()

    def local(self) -> int:
        from rankproof.gradients.job.local import local_ranks

        ranks = self._options.ranks or 2
        with local_ranks(self._options, self._folder, ranks, 0 if self._no_replay else self._room) as forks:
            traces, halt = follow(forks, self._options.timeout, self._interrupted)
        return self._judge(traces, halt)

    def joined(self, launcher: Launcher) -> int:
        from rankproof.gradients.job.forks import Fork
        from rankproof.gradients.job.joined import Link, RemoteRank
        from rankproof.gradients.job.local import first_run

        if launcher.size is None:
            raise UsageError(f"{launcher.name} does not say how many ranks there are: start the job with torchrun")
        share_rank_with_torch(launcher)
        if launcher.local_size != launcher.size:
            self._no_replay = self._no_replay or "the ranks are on several hosts, and their weights are not gathered"
        try:
            link = Link(launcher.rank, launcher.size, self._options.timeout)
        except JoinError as error:
            return self._report_absence(error, launcher.rank)
        body = first_run(
            self._options, link.share_folder(self._folder), link.rank, 0 if self._no_replay else self._room
        )
        with closing(Fork(self._folder / "records", link.environ, body)) as fork:
            if link.rank:
                return link.serve(fork, self._interrupted)
            others = [RemoteRank(link, rank) for rank in range(1, link.ranks)]
            traces, halt = follow([fork, *others], self._options.timeout, self._interrupted)
            link.release()
        status = self._judge(traces, halt)
        link.announce(status)
        return status

    def _report_absence(self, error: JoinError, rank: int) -> int:
        report = unstarted_report(self._options, error.size, str(error), error.details)
        if rank == error.reporting_rank:
            self._progress.finish(report)
        else:
            time.sleep(SECONDS_TO_REPORT)
        return report.exit_status

    def _judge(self, traces: list[Trace], halt: Halt) -> int:
        size = max(trace.end.model_bytes if trace.end else 0 for trace in traces)
        if not self._no_replay and size > self._room:
            self._no_replay = f"a model of {rough_size(size)} is too large to train in one process here"
        replayer: Replayer | str = self._no_replay or (lambda feeders: self._replay(len(traces), feeders))
        try:
            report = conclude(self._options, traces, halt, replayer)
        except Exception as error:
            # Under a launcher the other ranks wait for a status, so this cannot be left to the command line.
            report = unjudged_report(self._options, len(traces), [Fault.of(None, error)])
        self._progress.finish(report)
        return report.exit_status

    def _replay(self, ranks: int, feeders: Sequence[int]) -> Trace:
        from rankproof.gradients.job.local import replay_rank

        self._progress.say(
            f"rankproof: running {self._options.script} a second time, on one rank, up to its first optimizer step. "
            "What it writes is set aside; --no-replay skips this."
        )
        patience = min(self._options.timeout, 30 + 2 * ranks * (time.monotonic() - self._started))
        with replay_rank(self._options, self._folder, ranks, feeders) as forks:
            return follow(forks, patience, self._interrupted)[0][0]
