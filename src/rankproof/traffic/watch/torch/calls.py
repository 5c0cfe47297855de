"""Measures each collective before it starts, and again when its caller may first touch the result.

torch's `Work` is never replaced, so how that moment is found depends on who calls:

- Python code: when it waits for the work, finds it complete, or gets its future's result.
- A functional collective, as of DTensor and compiled code: in `wait_tensor`.
- DDP's reducer: at the end of the backward pass, just before the reducer waits itself.
- Any other C++: at once, by waiting there. torch's own such callers wait straight away too.
"""

import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankproof.backends.catalog import CATALOG
from rankproof.backends.traits import Traits
from rankproof.interception import sites
from rankproof.interception.operators import OPERATORS, intercept, intercept_operators, root_of
from rankproof.interception.tensors import has_values, is_dense, tensors_in
from rankproof.traffic.checks.calls import CallForm, CallSeries, WatchedCall
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.watch.patching import replace_function
from rankproof.traffic.watch.torch.buffers import CallTensors, read_call
from rankproof.traffic.watch.torch.devices import CAPTURED, DeviceQueue, is_host, on_stream_of
from rankproof.traffic.watch.torch.pending import BuffersInUse, PendingOp
from rankproof.traffic.watch.torch.small_sums import draft_small_sum, is_small_sum, make_small_sum

_METHODS = """
    allreduce allreduce_coalesced reduce broadcast gather scatter barrier monitored_barrier send recv recv_anysource
    allgather allgather_coalesced _allgather_base all_gather_single allgather_into_tensor_coalesced
    all_gather_single_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
""".split()
_FUNCTIONAL = """
    all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ broadcast broadcast_ all_to_all_single
    all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced isend irecv batch_p2p_ops
    reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced wait_tensor
""".split()
_MOST_UNAWAITED = 1024
# Between two ranks. Each tag takes a series, and some scripts never use one twice.
_MOST_TAGS = 1024
_TWO_RECEIVES = "a receive from any rank was open beside another"
_HOST = torch.device("cpu")
_SWEEPS_OWN_CALLS = f"{sites.OUR_FOLDER}backends"


class _CurrentCaller(threading.local):
    ops: list[PendingOp] | None = None
    """Collects the calls of the Python method or functional collective that is running."""
    coalesced: list[PendingOp] | None = None
    reduction = ""


@dataclass
class WatchedGroup:
    name: str
    series: CallSeries
    libraries: dict[str, Traits | None] = field(default_factory=dict)
    """By the type of device."""
    takes_any_sender: bool = False
    tags: dict[tuple[int, int], set[int]] = field(default_factory=dict)
    """By sender and receiver, those whose messages are checked."""


@dataclass(slots=True)
class _AwaitedWork:
    reference: "weakref.ref[Any]"
    ops: list[PendingOp]
    future: Any = None


class TorchCalls:
    """Sees every collective. It does nothing until `attach`."""

    _guard: RankGuard
    queue: DeviceQueue

    def __init__(self) -> None:
        self.groups: dict[str, WatchedGroup] = {}
        self._is_attached = False
        self._caller, self._in_use = _CurrentCaller(), BuffersInUse()
        self._works: dict[int, _AwaitedWork] = {}
        self._results: OrderedDict[int, list[PendingOp]] = OrderedDict()
        self._kernels = [
            intercept(self._kernel),
            intercept_operators("_c10d_functional", _FUNCTIONAL, self._functional),
        ]
        for name in _METHODS:
            replace_function(dist.ProcessGroup, name, self._wrap_method)
        replace_function(dist.ProcessGroup, "allreduce", self._wrap_allreduce)
        replace_function(dist.ProcessGroup, "_start_coalescing", self._wrap_start_coalescing)
        replace_function(dist.ProcessGroup, "_end_coalescing", self._wrap_end_coalescing)
        replace_function(dist.Work, "wait", self._wrap_wait)
        replace_function(dist.Work, "is_completed", self._wrap_is_completed)
        replace_function(dist.Work, "get_future", self._wrap_get_future)

    def attach(self, guard: RankGuard) -> None:
        self._guard, self.queue, self._is_attached = guard, DeviceQueue(guard), True

    def close(self) -> None:
        """Give up the calls that the script has not waited for."""
        for ops in (*(awaited.ops for awaited in list(self._works.values())), *self._results.values()):
            for pending in ops:
                pending.abandon()
        self.queue.close()

    def group_of(self, group: Any) -> WatchedGroup | None:
        """None for a group of one rank, and for one that is no part of the job."""
        try:
            if (watched := self.groups.get(name := group.group_name)) is None:
                watched = WatchedGroup(name, self._guard.series(name, dist.get_process_group_ranks(group)))
                self.groups[name] = watched
        except (KeyError, RuntimeError, ValueError):
            self._guard.note("calls on a group that torch.distributed did not make were not checked")
            return None
        return watched if len(watched.series.members) > 1 else None

    def _kernel(self, operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        if not self._is_attached:
            return proceed()
        self._guard.hold_if_halted()
        if not self._guard.log.is_active:
            return proceed()
        collector = self._caller.ops
        try:
            is_reducers = collector is None and _is_reducer(operator)
            pending = self._prepare(operator, arguments, "sum" if is_reducers else self._caller.reduction)
        except Exception as error:
            return self._proceed_after(error, proceed)
        if pending is None:
            return proceed()
        pending.begin_wait()  # Making a communicator waits for the other ranks, and so does a monitored barrier.
        try:
            result = proceed()
        except BaseException as error:
            pending.end_wait(error if operator == "monitored_barrier_" else None)
            pending.cancel()
            raise
        pending.end_wait()
        try:
            pending.mark_started()
            if collector is not None:
                collector.append(pending)
            elif OPERATORS[operator].op not in ("send", "recv"):
                work = result[-1] if isinstance(result, tuple) else result
                await_work = partial(_wait_for_others, pending, None if work is None else dist.Work.unbox(work))
                if is_reducers:
                    torch.autograd.Variable._execution_engine.queue_callback(await_work)
                else:
                    await_work()
        except Exception as error:
            self._guard.stand_down(error)
        return result

    def _proceed_after(self, error: Exception, proceed: Callable[[], Any]) -> Any:
        """Make a call that we could not read, and stand down, unless torch refuses it too as the script's mistake."""
        result = proceed()
        self._guard.stand_down(error)
        return result

    def _prepare(self, operator: str, arguments: dict[str, Any], reduction: str) -> PendingOp | None:
        first = _first_tensor(arguments)
        if first is None or not has_values(first) or _is_ours():
            return None
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if (watched := self.group_of(group)) is None:
            return None
        op, device = OPERATORS[operator].op, first.device
        obstacle = _obstacle(first)
        if not obstacle:
            self.queue.collect()
        site = self._guard.before_call()
        pending = PendingOp(self._guard, self.queue, self._in_use, _HOST if obstacle else device)
        series: CallSeries | None = watched.series
        if op in ("send", "recv"):
            series = self._series_of_message(watched, op, arguments, pending, device)
        if series is None:
            return None
        if device.type not in watched.libraries:
            watched.libraries[device.type] = CATALOG.get(group._get_backend(device).name())
        if first.layout == torch.strided:
            calls = read_call(operator, arguments, watched.series.place, len(watched.series.members), reduction)
        else:
            calls = [CallTensors(CallForm(op), (), ())]
        if watched.takes_any_sender and op == "recv" and self._has_open_receive():
            obstacle = _TWO_RECEIVES
        try:
            for tensors in calls:
                call = self._guard.draft(series, tensors.form, watched.libraries[device.type], site)
                call.unchecked = obstacle
                if pending.sender_series is None:
                    series.issued += 1
                else:
                    call.is_sampled = True
                pending.add(call, tensors)
        except Exception:
            pending.cancel()
            raise
        return pending

    def _series_of_message(
        self, group: WatchedGroup, op: str, arguments: dict[str, Any], pending: PendingOp, device: Any
    ) -> CallSeries | None:
        """None for a message that is not checked."""
        members, rank, peer = group.series.members, self._guard.rank, root_of(arguments)
        tag = arguments["tag"] if device.type == "cpu" else 0  # NCCL ignores tags.

        def between(sender: int, receiver: int) -> CallSeries | None:
            tags = group.tags.setdefault((sender, receiver), set())
            if tag not in tags and len(tags) >= _MOST_TAGS:
                self._guard.note(f"messages were checked only under the first {_MOST_TAGS:,} tags between two ranks")
                return None
            tags.add(tag)
            return self._guard.pair(f"{group.series.key}/{tag}", sender, receiver)

        if peer is None:
            group.takes_any_sender = True
            pending.sender_series = lambda place: between(members[place], rank)
            return CallSeries("from any rank", (rank, rank), 0)
        if members[peer] == rank:
            return None
        return between(rank, members[peer]) if op == "send" else between(members[peer], rank)

    def _has_open_receive(self) -> bool:
        """Whether any receive is open. Those are marked, since beside one from any rank a message may go to either."""
        receives = [
            call
            for awaited in list(self._works.values())
            for pending in awaited.ops
            for call, _ in pending.calls
            if call.is_message and not call.is_send
        ]
        for call in receives:
            call.unchecked = _TWO_RECEIVES
        return bool(receives)

    def _functional(self, operator: str, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        if operator == "wait_tensor":
            ops = self._guard.safely(self._take_result, arguments["tensor"]) if self._results else None
            return _await(ops or [], proceed)
        caller = self._caller
        outer, caller.ops = caller.ops, []
        caller.reduction = arguments.get("reduce_op", "")
        try:
            result = proceed()
        finally:
            ops, caller.ops, caller.reduction = caller.ops, outer, ""
        if ops:
            self._guard.safely(self._keep_results, [result, arguments.get("tensors")], ops)
        return result

    def _keep_results(self, results: list[Any], ops: list[PendingOp]) -> None:
        # One wait serves all the tensors of a coalesced call.
        for tensor in tensors_in(results):
            self._results[_storage(tensor)] = ops
        while len(self._results) > _MOST_UNAWAITED:
            self._results.popitem(last=False)

    def _take_result(self, tensor: Any) -> list[PendingOp] | None:
        return self._results.pop(_storage(tensor), None)

    def _wrap_method(self, method: Any) -> Callable[..., Any]:
        caller = self._caller

        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            outer, caller.ops = caller.ops, []
            try:
                work = method(group, *args, **kwargs)
            finally:
                ops, caller.ops = caller.ops, outer
            if caller.coalesced is not None:
                caller.coalesced += ops
            elif ops:
                self._follow(work, ops)
            return work

        return wrapper

    def _wrap_allreduce(self, method: Any) -> Callable[..., Any]:
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            is_free = self._is_attached and self._guard.log.is_active and self._in_use.is_empty and not kwargs
            if is_free and (call := self._guard.safely(self._draft_small_sum, group, args)):
                return make_small_sum(self._guard, call, group._get_backend(_HOST), *args)
            return method(group, *args, **kwargs)

        return wrapper

    def _draft_small_sum(self, group: Any, args: tuple[Any, ...]) -> WatchedCall | None:
        if len(args) != 2 or type(group) is not dist.ProcessGroup or not is_small_sum(*args) or _is_ours():
            return None
        watched = self.group_of(group)
        # The first call on the host goes the long way, which finds the library.
        if watched is None or (library := watched.libraries.get("cpu")) is None:
            return None
        return draft_small_sum(self._guard, watched.series, library, args[0][0])

    def _wrap_start_coalescing(self, method: Any) -> Callable[..., Any]:
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(group, *args, **kwargs)
            self._caller.coalesced = []  # None of the calls that follow runs before the end.
            return result

        return wrapper

    def _wrap_end_coalescing(self, method: Any) -> Callable[..., Any]:
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            ops, self._caller.coalesced = self._caller.coalesced, None
            work = method(group, *args, **kwargs)
            if ops:
                self._follow(work, ops)
            return work

        return wrapper

    def _follow(self, work: Any, ops: list[PendingOp]) -> None:
        if work is None:  # NCCL has put the call on the current stream.
            for pending in ops:
                pending.complete()
            return
        key, works = id(work), self._works
        works[key] = _AwaitedWork(weakref.ref(work, lambda _: works.pop(key, None)), ops)

    def _wrap_wait(self, wait: Any) -> Callable[..., Any]:
        works, torchs_own = self._works, vars(dist.distributed_c10d)

        def wrapper(work: Any, *args: Any, **kwargs: Any) -> Any:
            if (awaited := works.get(id(work))) is None:
                return wait(work, *args, **kwargs)
            if awaited.future is not None:
                result = wait(work, *args, **kwargs)
                awaited.future.wait()
                return result
            if sys._getframe(1).f_globals is not torchs_own:
                for pending in awaited.ops:
                    self._guard.safely(pending.look_for_writes)
            return _await(awaited.ops, lambda: wait(work, *args, **kwargs), work)

        return wrapper

    def _wrap_is_completed(self, is_completed: Any) -> Callable[..., Any]:
        def wrapper(work: Any) -> Any:
            result, awaited = is_completed(work), self._works.get(id(work))
            if result and awaited is not None and any(pending.calls for pending in awaited.ops):
                _wait_quietly(work)
            return result

        return wrapper

    def _wrap_get_future(self, get_future: Any) -> Callable[..., Any]:
        def wrapper(work: Any) -> Any:
            future = get_future(work)
            if (awaited := self._works.get(id(work))) is None:
                return future
            if awaited.future is None:
                ops = awaited.ops
                for pending in ops:
                    pending.begin_wait(blocks=False)
                awaited.future = future.then(partial(_after_future, ops))
            return awaited.future

        return wrapper


def _await(ops: list[PendingOp], wait: Callable[[], Any], work: Any = None) -> Any:
    for pending in ops[:1]:
        pending.begin_wait()
    try:
        result = wait()
    except BaseException as error:
        for pending in ops:
            pending.end_wait(error)
        raise
    for pending in ops:
        pending.complete(work)
    return result


def _after_future(ops: list[PendingOp], future: Any) -> Any:
    device = ops[0].device
    sums = [call for pending in ops for call, _ in pending.calls if call.blocking]
    with on_stream_of(sums[0].series, device) if sums and not is_host(device) else nullcontext():
        return _await(ops, future.value)


def _wait_quietly(work: Any) -> None:
    """Wait for a finished work. Its error is left for the script's own wait to raise."""
    with suppress(RuntimeError):
        work.wait()


def _wait_for_others(pending: PendingOp, work: Any) -> None:
    """Wait on behalf of C++ code, whose own wait will raise any error again."""
    with suppress(RuntimeError):
        _await([pending], work.wait if work is not None else lambda: None)


def _first_tensor(arguments: dict[str, Any]) -> Any:
    for value in arguments.values():
        while type(value) is list and value:
            value = value[0]
        if isinstance(value, torch.Tensor):
            return value
    return None


def _is_reducer(operator: str) -> bool:
    """Whether this call, which comes from C++, is made by a hook on a parameter's gradient."""
    node = torch._C._current_autograd_node() if operator == "allreduce_" else None
    return node is not None and node.name().endswith("AccumulateGrad")


def _is_ours() -> bool:
    """Whether `preflight` makes this call, which sends NaNs on purpose and checks the result itself."""
    if "rankproof.backends.torch.backend" not in sys.modules:
        return False
    return any(frame.f_code.co_filename.startswith(_SWEEPS_OWN_CALLS) for frame in sites.frames())


def _obstacle(tensor: Any) -> str:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return CAPTURED
    return "" if tensor.layout == torch.strided else "its tensor is sparse"


def _storage(tensor: Any) -> int:
    return int(torch._C._storage_id(tensor)) if is_dense(tensor) else 0
