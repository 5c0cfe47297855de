"""Runs the script in forks of this process, which has imported torch once for all of them."""

import gc
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from rankproof.comm.framing import FrameReader, frame
from rankproof.gradients.options import MAX_RANKS, Options
from rankproof.gradients.records import End, Watcher, WatcherFault, frame_record
from rankproof.gradients.reruns import Rerun
from rankproof.gradients.watch.plan import RecordingPlan
from rankproof.gradients.watch.probe import WeightMover
from rankproof.gradients.watch.replay_inputs import InputPlayer, InputRecorder, ReplayInputs
from rankproof.gradients.watch.script import RerunContext, watch_script
from rankproof.interception.releases import LIBUV_TAKES_A_SOCKET, torch_release
from rankproof.jobs.environment import LOOPBACK, inherited_variables, torchrun_variables
from rankproof.jobs.lifeline import Lifeline
from rankproof.jobs.signals import was_interrupted
from rankproof.jobs.supervisor import Ended, Message, Printed, Supervisor

OnWrapUp = Callable[[Callable[[], None]], None]
"""Takes what to do when the rank is asked to wrap up."""
Body = Callable[[int, OnWrapUp], NoReturn]
"""A rank's work, given the descriptor for its records. It catches the script's exceptions, so any other is ours."""

_POLL_SECONDS = 0.02


class ForkedRanks:
    """Some forks of one supervisor, and the records that they write."""

    def __init__(self, job: Supervisor, run: int = 0) -> None:
        """`run` is a number that no earlier run has had."""
        self.was_interrupted = False
        """Whether a signal that asks to stop has ended one of them."""
        self.fatal_signal: int | None = None
        """The signal that has killed one of them, if any has."""
        self._job, self._first_id = job, run * MAX_RANKS
        self._files: list[tuple[FileIO, FrameReader]] = []

    def start(self, environ: Mapping[str, str], body: Body) -> None:
        number = self._first_id + len(self._files)
        path = self._job.folder / f"records-{number}"
        with self._job.writing():
            path.touch()
        self._files.append((FileIO(path), FrameReader()))
        self._job.fork(number, environ, lambda lifeline: _run_rank(lifeline, path, body))

    def read(self) -> list[bytes]:
        """Each fork's new records, after a short wait. One that dies without a word gets its last record from here."""
        last = [b""] * len(self._files)
        for event in self._job.poll(_POLL_SECONDS):
            match event:
                case Printed(line):
                    # Standard output is the report's. A reader that has gone is no fault of the script's.
                    with suppress(OSError):
                        os.write(2, line)
                case Message(number, records) if number >= self._first_id:
                    last[number - self._first_id] += records
                case Ended(number) if number >= self._first_id:
                    last[number - self._first_id] += frame_record(self._end_of(number))
        return [self._new_records(index) + records for index, records in enumerate(last)]

    def wrap_up(self) -> None:
        for index in range(len(self._files)):
            self._job.send(self._first_id + index, "cut")

    def stop(self) -> None:
        """Kill the forks, and pass on what they had printed."""
        self._job.stop()
        self.read()
        for file, _ in self._files:
            file.close()

    def _new_records(self, index: int) -> bytes:
        """The fork's new, whole records. One that its death cut short must not swallow the last."""
        file, reader = self._files[index]
        return b"".join(map(frame, reader.feed(file.readall())))

    def _end_of(self, number: int) -> End:
        status = self._job.exit_status(number)
        self.was_interrupted |= was_interrupted(status)
        if status is not None and status < 0:
            self.fatal_signal = -status
        text = f"it {self._job.how_it_ended(number)}"
        return End(how="finished" if status == 0 else "crashed", text=text, time=time.time())


def first_run(options: Options, folder: Path, rank: int, room: int) -> Body:
    """The script's run on one of the ranks. `room` is the largest model, in bytes, to keep for a replay."""

    def body(file: int, on_wrap_up: OnWrapUp) -> NoReturn:
        inputs = InputRecorder(folder, rank, room) if room else ReplayInputs()
        watch_script(
            options, file, RecordingPlan(options.steps, inputs, loss_scale=options.loss_scale or 1), on_wrap_up
        )

    return body


def further_run(options: Options, folder: Path, rank: int, plan: Rerun, number: int) -> Body:
    """One rank's part in the run with this number, where the first is 0."""

    def body(file: int, on_wrap_up: OnWrapUp) -> NoReturn:
        nothing = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nothing, 1)
        os.dup2(nothing, 2)
        inputs = InputPlayer(folder, plan.batch_ranks) if plan.purpose == "replay" else ReplayInputs()
        mover = WeightMover(rank, plan.moves) if plan.purpose == "derivative" else None
        recording = RecordingPlan(plan.steps, inputs, mover, options.loss_scale or 1, plan.shrink)
        context = RerunContext(plan, f"rankproof-run-{number}", folder / f"scratch-{number}-{rank}")
        watch_script(options, file, recording, on_wrap_up, context)

    return body


def start_on_loopback(forks: ForkedRanks, bodies: Sequence[Body], threads: int) -> None:
    """Start a job of its own, with a rank for each body."""
    with socket.create_server((LOOPBACK, 0), backlog=128) as listener:
        port = listener.getsockname()[1]

        def with_store(rank: int) -> Body:
            def body(file: int, on_wrap_up: OnWrapUp) -> NoReturn:
                # torch's own store would listen on every interface. It shares this one, found by its port.
                if rank == 0:
                    _store = dist.TCPStore(
                        LOOPBACK,
                        port,
                        is_master=True,
                        wait_for_workers=False,
                        multi_tenant=True,
                        master_listen_fd=listener.detach(),
                        use_libuv=torch_release() >= LIBUV_TAKES_A_SOCKET,
                    )
                listener.close()
                torch.set_num_threads(max(threads, torch.get_num_threads()))
                bodies[rank](file, on_wrap_up)

            return body

        for rank in range(len(bodies)):
            forks.start(inherited_variables() | torchrun_variables(rank, len(bodies), port), with_store(rank))


def _run_rank(lifeline: Lifeline, records: Path, body: Body) -> None:
    def on_wrap_up(action: Callable[[], None]) -> None:
        def wait() -> None:
            lifeline.receive()
            action()

        threading.Thread(target=wait, name="cut", daemon=True).start()

    gc.freeze()  # The search for parameters then looks only at what the script makes.
    try:
        body(os.open(records, os.O_WRONLY), on_wrap_up)
    except BaseException as error:
        # Not by the file, since a full disk may be what went wrong.
        last = (WatcherFault.of(Watcher.SCRIPT, error), End(how="broken", time=time.time()))
        lifeline.send(b"".join(map(frame_record, last)))
