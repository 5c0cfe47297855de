"""Watches an MLX job.

A call only builds a graph, and may never run. So its digests become part of that graph, and the call counts once the
script has had it evaluated. The guard itself evaluates nothing.
"""

import io
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import mlx.core as mx
import numpy as np
import wrapt

from rankproof.backends.catalog import CATALOG
from rankproof.backends.mlx.transport import launched_transport, mlx_address
from rankproof.errors import RankproofError
from rankproof.traffic.checks.calls import MESSAGE_ROOT, Buffers, CallForm, CallSeries, WatchedCall
from rankproof.traffic.job.joining import open_channel_at
from rankproof.traffic.job.process import GuardedProcess
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.watch.mlx.arrays import MlxArrays
from rankproof.traffic.watch.patching import replace_function

_REDUCTIONS = {"all_sum": "sum", "all_max": "max", "all_min": "min"}
_CALLS = (*_REDUCTIONS, "all_gather", "sum_scatter", "send", "recv", "recv_like")
# These run a function once, on placeholders, and some have no rule for a dependency between arrays.
_TRACERS = ("compile", "vmap", "jvp")
# A call that so many evaluations have passed by keeps its place, but lets go of its arrays.
_MOST_EVALUATIONS = 32
_MOST_PENDING = 4096


@dataclass(slots=True)
class _LazyCall:
    call: WatchedCall
    marker: Any
    """A small array that is evaluated whenever the call's result is."""
    evaluations: int = 0
    queued_in: int | None = None
    """The number of the `async_eval` that started it, from 1, or 0 if it has ended. None if it has not started."""

    def has_run(self) -> bool:
        # MLX tells whether an array is evaluated only in that its graph then has no edges.
        mx.export_to_dot(graph := io.StringIO(), self.marker)
        return "->" not in graph.getvalue()


class _Tracing(threading.local):
    depth = 0


class MlxWatch:
    def __init__(self, process: GuardedProcess) -> None:
        self._process, self._arrays, self._tracing = process, MlxArrays(), _Tracing()
        self._guard: RankGuard | None = None
        self._pending: list[_LazyCall] = []
        self._ahead: Counter[CallSeries] = Counter()
        self._async_evaluations = 0
        self._owner: int | None = None
        """The thread that makes the calls. MLX's arrays may not be read on another."""
        self._init = mx.distributed.init
        replace_function(mx.distributed, "init", self._wrap_init)
        for name in _CALLS:
            replace_function(mx.distributed, name, partial(self._wrap_call, name))
        for name in _TRACERS:
            replace_function(mx, name, self._wrap_tracer)
        for owner, name in ((mx, "eval"), (mx.array, "item"), (mx.array, "tolist")):
            replace_function(owner, name, self._wrap_evaluation)
        replace_function(mx, "async_eval", self._wrap_async_eval)
        wrapt.register_post_import_hook(
            lambda module: replace_function(module.Optimizer, "init", self._wrap_optimizer_init), "mlx.optimizers"
        )

    def collect(self, before_step: int, seconds: float) -> bool:
        """MLX cannot wait for a limited time, so this waits either to the end or, with no seconds, not at all."""
        if self._guard is not None and self._owner == threading.get_ident():
            self._collect_ended(self._guard)
            if seconds:
                self._submit(self._guard, self._async_evaluations + 1)
        return True

    def _collect_ended(self, guard: RankGuard) -> None:
        """Submit the calls that have run, but for those that the latest `async_eval` may still be running."""
        self._issue_those_run(guard, 0)
        self._submit(guard, max(self._async_evaluations, 1))

    def _submit(self, guard: RankGuard, below: int) -> None:
        """Read the digests of the calls that were started before this `async_eval`. That waits until they have run."""
        left = []
        for lazy in self._pending:
            if lazy.queued_in is None or lazy.queued_in >= below:
                left.append(lazy)
                continue
            for digest in (*lazy.call.inputs, *lazy.call.outputs):
                digest.convert(np.array)
            guard.submit(lazy.call)
        self._pending = left

    def poll(self) -> None:
        pass

    def close(self) -> None:
        pass

    def ruined_parameters(self) -> list[str]:
        return []

    def _issue_those_run(self, guard: RankGuard, queued_in: int) -> None:
        for lazy in self._pending:
            if lazy.queued_in is None and lazy.has_run():
                lazy.queued_in = queued_in
                self._ahead[lazy.call.series] -= 1
                guard.issue(lazy.call)

    def _wrap_init(self, init: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._guarded(self._start, group := init(*args, **kwargs))
            return group

        return wrapper

    def _wrap_optimizer_init(self, init: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._guard is not None:
                self._guard.log.has_unwatched_optimizer = True
            return init(*args, **kwargs)

        return wrapper

    def _start(self, group: Any) -> None:
        rank, size = group.rank(), group.size()
        if size < 2 or not self._process.can_start:
            return
        transport = launched_transport(os.environ)
        if (address := mlx_address(transport)) is None:
            raise RankproofError("MLX's ring and JACCL can be guarded, but not its MPI or NCCL back end")
        self._library = CATALOG[transport]
        self._guard = self._process.start_guard(rank, self, partial(open_channel_at, address, rank, size))
        self._world = self._guard.series("world", range(size))

    def _wrap_call(self, name: str, function: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            watched = self._guarded(self._watch, name, args, kwargs, result)
            return result if watched is None else watched

        return wrapper

    def _watch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """The result, made to depend on the call's digests. None if the call is not watched."""
        group = kwargs.get("group") or self._init()
        self._start(group)
        if (guard := self._guard) is None or group.size() < 2:
            return None
        if self._tracing.depth or group.size() != len(self._world.members):
            guard.note("calls inside mx.compile, mx.vmap or mx.jvp, and on split groups, were not checked")
            return None
        self._owner = threading.get_ident()
        if self._pending and self._pending[0].queued_in is None and self._pending[0].has_run():
            self._collect_ended(guard)  # The script has read an array in a way that we do not see, as numpy does.
        site = guard.before_call()
        series, form, inputs, outputs = self._read(guard, name, args, kwargs, result)
        call = guard.draft(series, form, self._library, site, self._ahead[series])
        call.ended = call.started
        with self._arrays.unseen():
            if call.is_measured:
                call.measure_inputs(self._arrays, inputs)
            if call.is_measured:
                call.measure_outputs(self._arrays, outputs)
            marker = mx.array(0) + 0
        self._ahead[series] += 1
        self._pending.append(_LazyCall(call, marker))
        if len(self._pending) > _MOST_PENDING:
            self._ahead[self._pending.pop(0).call.series] -= 1
        digests = [array for digest in (*call.inputs, *call.outputs) for array in digest.arrays()]
        return mx.depends([result], [marker, *digests])[0]

    def _read(
        self, guard: RankGuard, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> tuple[CallSeries, CallForm, Buffers, Buffers]:
        size = len(self._world.members)
        if name in ("recv", "recv_like"):
            series = guard.pair("world", kwargs["src"] if "src" in kwargs else args[-1], guard.rank)
            return series, CallForm("send_recv", result.nbytes, root=MESSAGE_ROOT), (), [(result, 1)]
        given = kwargs["x"] if "x" in kwargs else args[0]
        given = given if isinstance(given, mx.array) else mx.array(given, result.dtype)
        if name == "send":
            series = guard.pair("world", guard.rank, kwargs["dst"] if "dst" in kwargs else args[-1])
            return series, CallForm("send_recv", given.nbytes, root=MESSAGE_ROOT), [(given, 1)], ()
        if name == "all_gather":
            return self._world, CallForm(name, result.nbytes), [(given, 1)], [(result, size)]
        op, pieces = ("reduce_scatter", size) if name == "sum_scatter" else ("all_reduce", 1)
        form = CallForm(op, given.nbytes, self._arrays.describe(given)[0], _REDUCTIONS.get(name, "sum"))
        return self._world, form, [(given, pieces)], [(result, 1)]

    def _wrap_tracer(self, transform: Any) -> Callable[..., Any]:
        tracing = self._tracing

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not args or not callable(function := args[0]):
                return transform(*args, **kwargs)

            @wraps(function, updated=())
            def traced(*inner: Any, **keywords: Any) -> Any:
                tracing.depth += 1
                try:
                    return function(*inner, **keywords)
                finally:
                    tracing.depth -= 1

            return transform(traced, *args[1:], **kwargs)

        return wrapper

    def _wrap_evaluation(self, evaluate: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (guard := self._guard) is None or not self._pending or self._owner != threading.get_ident():
                return evaluate(*args, **kwargs)
            guard.hold_if_halted()
            # Which call holds an evaluation up is not known, but a rank that is missing from any is from the last.
            result = guard.wait_in(self._pending[-1].call, lambda: evaluate(*args, **kwargs))
            self._guarded(self._after_evaluation, guard)
            return result

        return wrapper

    def _after_evaluation(self, guard: RankGuard) -> None:
        before = len(self._pending)
        self._collect_ended(guard)
        if len(self._pending) == before:
            return
        for lazy in self._pending:
            lazy.evaluations += 1
            if lazy.evaluations == _MOST_EVALUATIONS and lazy.queued_in is None:
                lazy.call.inputs, lazy.call.outputs, lazy.call.unchecked = [], [], "it ran long after it was made"

    def _wrap_async_eval(self, evaluate: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = evaluate(*args, **kwargs)
            if self._owner == threading.get_ident():
                self._guarded(self._after_async_eval)
            return result

        return wrapper

    def _after_async_eval(self) -> None:
        assert self._guard is not None
        self._async_evaluations += 1
        self._issue_those_run(self._guard, self._async_evaluations)
        self._submit(self._guard, self._async_evaluations - 1)

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        if self._guard is not None:
            self._guard.hold_if_halted()
            if not self._guard.log.is_active:
                self._pending = []
                return None
        try:
            return work(*args)
        except Exception as error:
            self._process.stand_down(error)
            return None
