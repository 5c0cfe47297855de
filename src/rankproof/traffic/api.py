"""Puts this process under guard. It imports no framework: each is hooked if and when the script imports it."""

import multiprocessing.process
import multiprocessing.spawn
import sys
import threading
from collections.abc import Callable
from typing import Any

import wrapt

from rankproof.traffic.job.process import GuardedProcess
from rankproof.traffic.watch.patching import replace_function
from rankproof.traffic.watch.saves import watch_saves


def watch_process(process: GuardedProcess, for_children: object) -> None:
    """`for_children` is unpickled in each process that `multiprocessing` spawns, and must put that under guard."""

    def hook(watch: Callable[[GuardedProcess], object]) -> Callable[[Any], None]:
        def on_import(_: Any) -> None:
            try:
                watch(process)
            except Exception as error:
                process.stand_down(error)

        return on_import

    watch_saves(process)
    _follow_children(process, for_children)
    _note_exits(process)
    wrapt.register_post_import_hook(hook(_watch_torch), "torch")
    wrapt.register_post_import_hook(hook(_watch_mlx), "mlx.core")


def _watch_torch(process: GuardedProcess) -> object:
    from rankproof.interception.releases import require_torch

    require_torch("guard")
    from rankproof.traffic.watch.torch.install import TorchWatch

    return TorchWatch(process)


def _watch_mlx(process: GuardedProcess) -> object:
    from rankproof.traffic.watch.mlx.calls import MlxWatch

    return MlxWatch(process)


def _note_exits(process: GuardedProcess) -> None:
    def wrap(leave: Any) -> Callable[..., Any]:
        def wrapper(*args: Any) -> None:
            try:
                leave(*args)
            except SystemExit as ending:
                if threading.current_thread() is threading.main_thread():
                    process.note_exit(ending)
                raise

        return wrapper

    replace_function(sys, "exit", wrap)


def _follow_children(process: GuardedProcess, for_children: object) -> None:
    """Guard the ranks that a script may start itself. A fork has our hooks already."""

    def wrap_start(start: Any) -> Callable[..., Any]:
        def wrapper(child: Any) -> Any:
            process.has_children = True
            return start(child)

        return wrapper

    def wrap_preparation(prepare: Any) -> Callable[..., Any]:
        def wrapper(name: str) -> Any:
            return prepare(name) | ({"rankproof_guard": for_children} if process.can_start else {})

        return wrapper

    replace_function(multiprocessing.process.BaseProcess, "start", wrap_start)
    replace_function(multiprocessing.spawn, "get_preparation_data", wrap_preparation)
