"""Runs the script in this process as Python would, with a recorder beside it."""

import atexit
import os
import random
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from rankproof.gradients.options import Options
from rankproof.gradients.records import Ending, Watcher
from rankproof.gradients.reruns import Rerun
from rankproof.gradients.watch.blame import is_ours
from rankproof.gradients.watch.outputs import protect_outputs
from rankproof.gradients.watch.plan import RecordingPlan
from rankproof.gradients.watch.recorder import Recorder
from rankproof.gradients.watch.replay_inputs import CannotReplay
from rankproof.gradients.watch.rerun import prepare_rerun
from rankproof.gradients.watch.stand_in.install import install_stand_in
from rankproof.interception.script import delegate, flush_files, run_script
from rankproof.interception.sites import format_traceback, site_of


@dataclass(frozen=True)
class RerunContext:
    """Marks a further run of the script."""

    plan: Rerun
    label: str
    """The same on all its ranks, and on those of no other run."""
    scratch: Path
    """Takes the files that it writes."""


def watch_script(
    options: Options,
    file: int,
    recording: RecordingPlan,
    on_wrap_up: Callable[[Callable[[], None]], None],
    context: RerunContext | None = None,
) -> NoReturn:
    """Run the script for some optimizer steps, and write its records to the descriptor `file`.

    It never returns, since the other ranks may still need this one's connections.
    """
    pid = os.getpid()

    def leave(how: Ending, text: str = "", site: str = "") -> NoReturn:
        if os.getpid() != pid:
            os._exit(1 if how == "crashed" else 0)
        flush_files()
        recorder.end(how, text, site)
        while True:
            threading.Event().wait()

    def crash(error: BaseException, text: str) -> NoReturn:
        if stand_in and (limit := stand_in.limit_behind(error)):
            leave("cut", limit)
        if isinstance(error, Exception) and is_ours(error):
            recorder.fault(Watcher.SCRIPT, error)
        leave("crashed", text, site_of(error))

    recorder = Recorder(file, recording, leave)
    on_wrap_up(lambda: recorder.end("cut"))
    # As in separate processes, unseeded ranks draw different numbers; but the same ones in each run.
    seed = options.seed * 65_537 + int(os.environ["RANK"]) + 1_000_003
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.manual_seed(seed)
    stand_in = install_stand_in(options.cpu, recorder.notify)
    recorder.install()
    give_up = partial(leave, "cut")
    if context is not None:
        protect_outputs(context.scratch, give_up)
        prepare_rerun(context.plan, context.label, give_up)
    _adopt_spawn(give_up)
    atexit._clear()
    try:
        run_script(options.script, options.args, is_module=options.module)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            crash(ending, f"it exited with status {ending.code}" if isinstance(ending.code, int) else str(ending.code))
    except CannotReplay as reason:
        leave("cut", str(reason))
    except KeyboardInterrupt:
        # Dying of the signal tells the supervisor that this is an interrupt, and no crash.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        crash(error, format_traceback(error))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread() and "ThreadPool" not in thread.name:
            thread.join(10)
    atexit._run_exitfuncs()
    leave("finished")


def _adopt_spawn(give_up: Callable[[str], None]) -> None:
    """Make a script that spawns its own ranks run its worker in each of ours, which exist already."""
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    ours = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    start = dist.init_process_group

    has_spawned = False

    @wraps(start)
    def init_process_group(backend: Any = None, init_method: Any = None, *args: Any, **kwargs: Any) -> Any:
        if has_spawned:
            os.environ.update(ours)
            init_method = None
            kwargs.pop("store", None)
        return delegate(start, backend, init_method, *args, **kwargs)

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        nonlocal has_spawned
        if nprocs != ranks:
            give_up(f"the script spawns {nprocs} ranks of its own, so it runs only with -n {nprocs}")
        has_spawned = True
        delegate(fn, rank, *args)

    # Both are replaced before the script starts, since it may import them by name.
    dist.init_process_group = init_process_group
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = spawn
