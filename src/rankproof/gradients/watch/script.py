"""Runs the script in this process as Python would, with a recorder beside it."""

import atexit
import gc
import io
import os
import random
import runpy
import signal
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from rankproof.gradients.options import Options
from rankproof.gradients.records import Ending, Watcher
from rankproof.gradients.watch.blame import delegate, is_ours
from rankproof.gradients.watch.outputs import protect_outputs
from rankproof.gradients.watch.recorder import Recorder
from rankproof.gradients.watch.replay_inputs import CannotReplay, ReplayInputs
from rankproof.gradients.watch.sites import format_traceback


def watch_script(
    options: Options,
    file: int,
    steps: int,
    replay_inputs: ReplayInputs,
    on_wrap_up: Callable[[Callable[[], None]], None],
    scratch: Path | None,
) -> NoReturn:
    """Run the script for `steps` optimizer steps, and write its records to the descriptor `file`.

    It never returns, since the other ranks may still need this one's connections. `scratch` marks a second run, and
    takes the files that it writes.
    """
    pid = os.getpid()

    def leave(how: Ending, text: str = "") -> NoReturn:
        if os.getpid() != pid:
            os._exit(1 if how == "crashed" else 0)
        _flush_files()
        recorder.end(how, text)
        while True:
            threading.Event().wait()

    recorder = Recorder(file, steps, replay_inputs, leave)
    on_wrap_up(lambda: recorder.end("cut"))
    # As in separate processes, unseeded ranks draw different numbers; but the same ones in each run.
    seed = options.seed * 65_537 + int(os.environ["RANK"]) + 1_000_003
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.manual_seed(seed)
    recorder.install()
    if scratch is not None:
        protect_outputs(scratch, lambda reason: leave("cut", reason))
        _refuse_more_ranks()
    _adopt_spawn(lambda reason: leave("cut", reason))
    atexit._clear()
    try:
        run_script(options)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            leave(
                "crashed", f"it exited with status {ending.code}" if isinstance(ending.code, int) else str(ending.code)
            )
    except CannotReplay as reason:
        leave("cut", str(reason))
    except KeyboardInterrupt:
        # Dying of the signal tells the supervisor that this is an interrupt, and no crash.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        if isinstance(error, Exception) and is_ours(error):
            recorder.fault(Watcher.SCRIPT, error)
        leave("crashed", format_traceback(error))
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread() and "ThreadPool" not in thread.name:
            thread.join(10)
    atexit._run_exitfuncs()
    leave("finished")


def run_script(options: Options) -> None:
    """Run the script as `__main__`, where its globals stay alive: gloo can hang when they are freed."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [options.script, *options.args]
    if options.module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(options.script)  # type: ignore[attr-defined]
        return
    main.__file__ = os.path.abspath(options.script)
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    exec(compile(Path(options.script).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def _flush_files() -> None:
    """Flush every open file, since this process will be killed and never exit by itself."""
    for stream in (sys.stdout, sys.stderr, *gc.get_objects()):
        if type(stream) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, RuntimeError):
                stream.flush()


def _adopt_spawn(give_up: Callable[[str], None]) -> None:
    """Make a script that spawns its own ranks run its worker in each of ours, which exist already."""
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    ours = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    start = dist.init_process_group

    def join_ours(backend: Any = None, init_method: Any = None, *args: Any, **kwargs: Any) -> Any:
        os.environ.update(ours)
        return delegate(start, backend, None, *args, **{key: value for key, value in kwargs.items() if key != "store"})

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        if nprocs != ranks:
            give_up(f"the script spawns {nprocs} ranks of its own, so it runs only with -n {nprocs}")
        dist.init_process_group = join_ours
        delegate(fn, rank, *args)

    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = spawn


def _refuse_more_ranks() -> None:
    """Stop a replay whose script insists on more than the one rank that it has."""
    start = dist.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("world_size", -1) > 1:
            raise CannotReplay(f"the script asks for {kwargs['world_size']} ranks whatever WORLD_SIZE says")
        return delegate(start, *args, **kwargs)

    dist.init_process_group = init_process_group
