"""All the runs of one script: the first, and those that the checks ask for."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial

from rankproof.gradients.job.follow import follow
from rankproof.gradients.job.joined import JoinedJob
from rankproof.gradients.job.ranks import ForkedRanks, first_run, further_run, start_on_loopback
from rankproof.gradients.options import Options
from rankproof.gradients.records import StopReason, Trace
from rankproof.gradients.reruns import Rerun
from rankproof.jobs.memory import available_memory
from rankproof.jobs.process import name_signal
from rankproof.jobs.supervisor import Supervisor
from rankproof.progress import Progress
from rankproof.units import rough_size

# One process must hold the weights, the gradients, Adam's two moments and the joined batch's activations.
_MODEL_COPIES = 8
_START_SECONDS = 30
_PURPOSES = {
    "replay": "a second time, on one rank, up to its first optimizer step",
    "control": "again on one rank, to see whether its scale follows the number of ranks",
    "eager": "again without torch.compile, to count its loss's tokens",
    "derivative": "again with its weights moved a little, to compare the gradient with the change in the loss",
}


class ScriptRuns:
    """Runs the script in forks of this process: all the ranks, or under a launcher this one."""

    def __init__(
        self, options: Options, ranks: int, job: Supervisor, progress: Progress, interrupts: Callable[[], int]
    ) -> None:
        self.was_interrupted = False
        self.mishap = ""
        """What accident cost the replay, without which a wrong script may pass."""
        self._options, self._ranks, self._job, self._progress, self._interrupts = (
            options,
            ranks,
            job,
            progress,
            interrupts,
        )
        self._joined: JoinedJob | None = None
        self._is_one_host = True
        self._room_in_memory = available_memory() // _MODEL_COPIES
        self._room = min(self._room_in_memory, shutil.disk_usage(job.folder).free // _MODEL_COPIES)
        self._model_bytes = self._runs = 0
        self._seconds = 0.0
        self._announced: set[str] = set()

    def run_locally(self) -> tuple[list[Trace], StopReason]:
        forks = ForkedRanks(self._job)
        bodies = [first_run(self._options, self._job.folder, rank, self._kept_room) for rank in range(self._ranks)]
        start_on_loopback(forks, bodies, threads=1)
        return self._follow_first(forks)

    def lead(self, joined: JoinedJob, is_one_host: bool) -> tuple[list[Trace], StopReason]:
        """Make the first run as rank 0 of a launcher's job."""
        self._start_joined(joined, 0, is_one_host)
        return self._follow_first(joined)

    def serve(self, joined: JoinedJob, rank: int, is_one_host: bool) -> int:
        """Take part in every run as another rank of a launcher's job. Returns the exit status."""
        self._start_joined(joined, rank, is_one_host)
        return joined.serve(self._interrupts, partial(further_run, self._options, self._job.folder, rank))

    def obstacle(self, plan: Rerun) -> str:
        if not self._options.replay:
            return "--no-replay was given"
        if self.was_interrupted:
            return "the run was interrupted"
        if plan.alone and self._model_bytes > self._room_in_memory:
            return f"a model of {rough_size(self._model_bytes)} is too large to train in one process here"
        if plan.purpose == "replay" and not self._is_one_host:
            return "the ranks are on several hosts, and their weights are not gathered"
        if plan.purpose == "replay" and self._model_bytes > self._room:
            needed = rough_size(self._model_bytes * _MODEL_COPIES)
            self.mishap = f"the replay needs {needed} free in the temporary folder (TMPDIR)"
            return self.mishap
        return ""

    def rerun(self, plan: Rerun) -> list[Trace]:
        self._announce(plan)
        self._runs += 1
        ranks = 1 if plan.alone else self._ranks
        body = partial(further_run, self._options, self._job.folder, plan=plan, number=self._runs)
        source: JoinedJob | ForkedRanks
        if self._joined and not plan.alone:
            source = self._joined
            source.run_again(self._runs, plan, body(0))
        else:
            source = ForkedRanks(self._job, self._runs)
            # A replay does the work of all the ranks, so it gets their threads.
            threads = min(self._ranks, os.cpu_count() or 1) if plan.purpose == "replay" else 1
            start_on_loopback(source, [body(rank) for rank in range(ranks)], threads)
        # One rank may do the work of all, and be twice as slow at it.
        patience = min(self._options.timeout, _START_SECONDS + 2 * self._ranks * self._seconds)
        traces, halt = follow(source, ranks, patience, self._interrupts)
        if plan.purpose == "replay" and isinstance(source, ForkedRanks) and source.fatal_signal is not None:
            self.mishap = f"the replay was killed by {name_signal(source.fatal_signal)}"
        source.stop()
        self.was_interrupted |= halt == "interrupted"
        return traces

    @property
    def _kept_room(self) -> int:
        """The largest model whose weights the ranks keep for a replay."""
        return self._room if self._options.replay and self._is_one_host else 0

    def _start_joined(self, joined: JoinedJob, rank: int, is_one_host: bool) -> None:
        self._joined, self._is_one_host = joined, is_one_host
        joined.start(0, first_run(self._options, joined.share_folder(self._job.folder), rank, self._kept_room))

    def _follow_first(self, source: JoinedJob | ForkedRanks) -> tuple[list[Trace], StopReason]:
        started = time.monotonic()
        traces, halt = follow(source, self._ranks, self._options.timeout, self._interrupts)
        source.stop()
        self._seconds = time.monotonic() - started
        self._model_bytes = max(trace.end.model_bytes if trace.end else 0 for trace in traces)
        self.was_interrupted = halt == "interrupted"
        return traces, halt

    def _announce(self, plan: Rerun) -> None:
        if plan.purpose not in self._announced:
            self._announced.add(plan.purpose)
            self._progress.say(
                f"rankproof: running {self._options.script} {_PURPOSES[plan.purpose]}. "
                "What it writes is set aside; --no-replay skips this."
            )
