"""The other ranks of our own job that run on this host, found among its processes."""

from collections.abc import Collection
from contextlib import suppress

import psutil

from rankproof.errors import UsageError
from rankproof.launch.gforker import is_under_gforker
from rankproof.launch.launchers import Launcher, find_launcher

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
