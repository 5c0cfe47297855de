"""What a rank must do for its launcher's sake, so that the job ends and its last words get through."""

import fcntl
import io
import os
import select
import stat
import struct
import sys
import termios
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from rankproof.errors import UsageError
from rankproof.jobs.launchers import Launcher, find_launcher

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_SECONDS_APART = 10


def end_stopped_siblings(ranks: Collection[int]) -> None:
    """Kill these ranks if they are stopped, since mlx.launch would wait for ever and torchrun for half a minute.

    Only processes that our own parent started along with us, with our command line, as one of these ranks.
    """
    me = psutil.Process()
    with suppress(psutil.Error):
        parent = me.parent()
        for other in parent.children() if parent and ranks else ():
            with suppress(psutil.Error, UsageError):
                if other.status() == psutil.STATUS_STOPPED and _is_twin(me, other):
                    launcher = find_launcher(other.environ())
                    if launcher is not None and launcher.rank in ranks and _waits_for_it(launcher):
                        other.kill()


def running_siblings() -> set[int]:
    """The ranks, this one included, whose Python has started on this host and is not stopped."""
    me, ranks = psutil.Process(), set()
    for other in psutil.process_iter():
        with suppress(psutil.Error, UsageError):
            alive = other.status() != psutil.STATUS_STOPPED
            launcher = find_launcher(other.environ()) if alive and other.exe() == me.exe() else None
            if launcher is not None and _launcher_of(other) == _launcher_of(me):
                ranks.add(launcher.rank)
    return ranks


def _waits_for_it(launcher: Launcher) -> bool:
    return launcher.name in ("torchrun", "mlx.launch") or is_under_gforker()


def _is_twin(me: psutil.Process, other: psutil.Process) -> bool:
    if other.cmdline() != me.cmdline() or abs(other.create_time() - me.create_time()) >= _SECONDS_APART:
        return False
    mine, theirs = me.environ(), other.environ()
    return all(mine.get(name) == theirs.get(name) for name in _JOB_VARIABLES)


def _launcher_of(process: psutil.Process) -> psutil.Process | None:
    """The nearest ancestor that is not this same rank, as a wrapper script would be."""
    own = find_launcher(process.environ())
    for parent in process.parents():
        with suppress(psutil.AccessDenied, UsageError):
            if find_launcher(parent.environ()) == own:
                continue
        return parent
    return None


def abandon_job() -> None:
    """Tell MPICH's launcher that this rank will not join, or the other ranks wait in MPI_Init for it.

    The launcher takes an early exit for that of a program without MPI.
    """
    descriptor = os.environ.get("PMI_FD", "")
    if descriptor.isdecimal() and "mpi4py.MPI" not in sys.modules:
        drain_output()
        # A process that has said this and exits without its "finalize" ends the job.
        with suppress(OSError):
            os.write(int(descriptor), b"cmd=init pmi_version=1 pmi_subversion=1\n")
            if select.select([int(descriptor)], [], [], 2)[0]:
                os.read(int(descriptor), 1024)


def is_under_gforker() -> bool:
    """Whether MPICH's mpiexec.gforker started us. It never answers MPI_Abort, and forwards only ASCII."""
    with suppress(psutil.Error):
        return any("gforker" in parent.name() for parent in psutil.Process().parents()[:3])
    return False


def print_only_ascii() -> None:
    """Escape all other characters on standard output and error, at the first of which gforker stops forwarding."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="ascii", errors="backslashreplace")


_MOST_SECONDS = 2.0
# What has left our pipe may still have a daemon or two to pass.
_ONWARD_SECONDS = 0.05


def drain_output() -> None:
    """Return once the launcher has read all that this process printed, or has had fair time to.

    It may stop forwarding output as soon as any rank exits.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    deadline = time.monotonic() + _MOST_SECONDS
    while (_unread(1) or _unread(2)) and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(_ONWARD_SECONDS)


def _unread(descriptor: int) -> int:
    with suppress(OSError):
        request = termios.FIONREAD if stat.S_ISFIFO(os.fstat(descriptor).st_mode) else termios.TIOCOUTQ
        return int(struct.unpack("i", fcntl.ioctl(descriptor, request, bytes(4)))[0])
    return 0
