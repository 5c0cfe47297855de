"""Cleans up after a supervisor that was killed: ends its processes, stopped ones too, and removes its folder.

No code of ours runs after SIGKILL, and a stopped rank cannot notice that its parent has gone. So a shell waits on a
pipe from the supervisor, and runs this module only if the pipe closes before the supervisor has dismissed it.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from rankproof.jobs.process import Child, kill_all

# It outlasts a signal to every process of the job, after which the scheduler's SIGKILL may still come.
_WAITING = """trap '' INT TERM HUP QUIT USR1 USR2
while read -r entry; do entries="$entries $entry"; done
exec "$0" -P -m rankproof.jobs.janitor "$1" "$2" $entries"""
_START_TIME_ERROR = 2.0


class Janitor:
    """The supervisor's end: it starts the waiting shell, and tells it of each process."""

    def __init__(self, folder: Path, socket_folder: Path) -> None:
        reader, self._writer = os.pipe()
        nothing = os.open(os.devnull, os.O_WRONLY)
        try:
            argv = ["/bin/sh", "-c", _WAITING, sys.executable, str(folder), str(socket_folder)]
            self._shell = Child.spawn(argv, os.environ, (reader, nothing, nothing))
        finally:
            os.close(reader)
            os.close(nothing)

    def add(self, process: psutil.Process) -> None:
        """Its start time goes with its id, so that a later process with the same id is left alone."""
        with suppress(OSError, psutil.Error):
            os.write(self._writer, f"{process.pid}:{_start_time(process)}\n".encode())

    def close_pipe(self) -> None:
        """For a fork of the supervisor, whose copy of the pipe would keep it open."""
        os.close(self._writer)

    def dismiss(self) -> None:
        self._shell.kill()
        self.close_pipe()


def main(folder: str, socket_folder: str, *entries: str) -> None:
    """Kill the processes of these entries, as `Janitor.add` wrote them, and remove the folders."""
    doomed = []
    for pid, _, started in (entry.partition(":") for entry in entries):
        try:
            process = psutil.Process(int(pid))
            if abs(_start_time(process) - float(started)) > _START_TIME_ERROR:
                continue
            doomed += [process, *process.children(recursive=True)]
        except psutil.Error:
            pass  # Its id cannot be used again while its group has members.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(int(pid), signal.SIGKILL)
    kill_all(doomed)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(socket_folder, ignore_errors=True)


def _start_time(process: psutil.Process) -> float:
    """When a process started. Linux counts from a boot time that moves whenever the clock is set."""
    return process.create_time() - psutil.boot_time() if psutil.LINUX else process.create_time()


if __name__ == "__main__":
    main(*sys.argv[1:])
