"""Hooks into torch once it is imported, and starts the guard when the script makes its process group."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankproof.backends.torch.store import StoreMailbox, meet, own_connection
from rankproof.errors import RankproofError
from rankproof.interception.objects import instances_of
from rankproof.jobs.joining import JoinError
from rankproof.traffic.job.joining import SECONDS_TO_JOIN, open_channel
from rankproof.traffic.job.messages import GuardChannel
from rankproof.traffic.job.process import GuardedProcess
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.unguarded import UNGUARDED_RANKS
from rankproof.traffic.watch.patching import replace_function
from rankproof.traffic.watch.torch.calls import TorchCalls
from rankproof.traffic.watch.torch.weights import TorchWeights

_SECONDS_TO_KEEP_THE_STORE = 5.0


class TorchWatch:
    _weights: TorchWeights

    def __init__(self, process: GuardedProcess) -> None:
        self._process, self._calls = process, TorchCalls()
        self._guard: RankGuard | None = None
        self._store: Any = None
        self._size = 0
        self._has_optimizer = bool(instances_of(torch.optim.Optimizer))
        # The compiler would otherwise try to compile our hooks, when compiled code calls them.
        wrapt.register_post_import_hook(lambda _: _hide_from_compiler(), "torch._dynamo")
        replace_function(dist.distributed_c10d, "_update_default_pg", self._wrap_update)
        replace_function(torch.optim.Optimizer, "add_param_group", self._wrap_add_param_group)
        replace_function(torch.cuda.CUDAGraph, "capture_begin", self._wrap_capture_begin)
        replace_function(torch.cuda.CUDAGraph, "capture_end", self._wrap_capture_end)
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._on_step(TorchWeights.before_step, optimizer))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._on_step(TorchWeights.after_step, optimizer))
        if dist.is_initialized():
            self._on_new_job(dist.group.WORLD)

    def collect(self, before_step: int, seconds: float) -> bool:
        return self._calls.queue.collect_before(before_step, seconds)

    def poll(self) -> None:
        if self._guard is not None:
            self._calls.queue.collect_if_idle()

    def close(self) -> None:
        self._calls.close()

    def ruined_parameters(self) -> list[str]:
        return self._weights.ruined_parameters()

    def _wrap_update(self, update: Any) -> Callable[..., Any]:
        def wrapper(group: Any) -> None:
            update(group)
            try:
                self._on_new_job(group)
            except Exception as error:
                self._process.stand_down(error)

        return wrapper

    def _on_new_job(self, group: Any) -> None:
        """`group` is None when the script destroys its job. It may then make another of the same ranks."""
        self._calls.groups.clear()
        if self._guard is not None:
            if group is None:
                # A store that outlived its job would give the next one stale addresses.
                self._guard.has_joined.wait(_SECONDS_TO_KEEP_THE_STORE)
                self._store = None
            elif (group.rank(), group.size()) != (self._guard.rank, self._size):
                raise RankproofError("the script has made a second job, of other ranks")
        elif group is not None and group.size() > 1 and self._process.can_start:
            rank, self._size, self._store = group.rank(), group.size(), dist.distributed_c10d._get_default_store()
            guard = self._process.start_guard(rank, self, lambda: self._join(rank))
            guard.log.step = int(self._has_optimizer)
            self._calls.attach(guard)
            self._guard, self._weights = guard, TorchWeights(guard, self._calls)

    def _join(self, rank: int) -> GuardChannel:
        store = own_connection(self._store)
        try:
            session = meet(
                dist.PrefixStore("rankproof-guard", store), rank, self._size, SECONDS_TO_JOIN, owns_stderr=False
            )
        except JoinError as error:
            raise RankproofError(f"not every rank has a guard: {error}; {UNGUARDED_RANKS}") from None
        return open_channel(StoreMailbox(store, session, rank), rank, self._size, getattr(store, "host", None))

    def _wrap_add_param_group(self, add: Any) -> Callable[..., Any]:
        def wrapper(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._has_optimizer = True
            if self._guard is not None:
                self._guard.log.step = max(self._guard.log.step, 1)
            return add(optimizer, *args, **kwargs)

        return wrapper

    def _wrap_capture_begin(self, begin: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._guard is None:
                return begin(*args, **kwargs)
            was_capturing = self._calls.queue.is_capturing
            self._calls.queue.set_capturing(True)
            try:
                result = begin(*args, **kwargs)
            except BaseException:
                self._calls.queue.set_capturing(was_capturing)  # No `capture_end` follows.
                raise
            self._guard.note("the calls and steps that a CUDA graph replays were not seen")
            return result

        return wrapper

    def _wrap_capture_end(self, end: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                if self._guard is not None:
                    self._calls.queue.set_capturing(False)

        return wrapper

    def _on_step(self, hook: Callable[[TorchWeights, Any], None], optimizer: Any) -> None:
        if (guard := self._guard) is None or self._calls.queue.is_capturing:
            return
        guard.hold_if_halted()
        if guard.log.is_active:
            guard.log.step = max(guard.log.step, 1)
            try:
                hook(self._weights, optimizer)
            except Exception as error:
                guard.stand_down(error)


def _hide_from_compiler() -> None:
    import_module("torch._dynamo.trace_rules").add("rankproof")
