"""A short way for the commonest small call: a script's own all_reduce of a few figures on the host, awaited at once.

Most of such a call's cost would be the trip through a Python kernel. This hands it straight to the group's back end,
as torch's own kernel does.
"""

import time
from contextlib import suppress
from ctypes import string_at
from typing import Any

import torch
import torch.distributed as dist

from rankproof.backends.traits import Traits
from rankproof.traffic.checks.blocks import blocking_for
from rankproof.traffic.checks.calls import CallForm, CallSeries, WatchedCall
from rankproof.traffic.checks.digests import SMALL_CALL, Digest
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.watch.torch.arrays import dtype_name

_PLAIN = torch._C._dispatch_keys(torch.empty(0, device="cpu"))
_SUM = dist.ReduceOp.SUM
_SUMMED = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64))


def is_small_sum(tensors: Any, options: Any = None) -> bool:
    """Whether these arguments of `ProcessGroup.allreduce` are such a call, which the dispatcher would not change."""
    if type(tensors) is not list or len(tensors) != 1 or getattr(options, "asyncOp", True):
        return False
    tensor = tensors[0]
    return (
        type(tensor) is torch.Tensor
        and torch._C._dispatch_keys(tensor) == _PLAIN
        and tensor.dtype in _SUMMED
        and 0 < tensor.nbytes <= SMALL_CALL
        and tensor.is_contiguous()
        and not tensor.requires_grad
        and options.reduceOp == _SUM
        and not torch._C._len_torch_dispatch_stack()
        and not torch.autograd._profiler_enabled()
    )


def draft_small_sum(guard: RankGuard, series: CallSeries, library: Traits, tensor: Any) -> WatchedCall:
    size, dtype = tensor.nbytes, dtype_name(tensor.dtype)
    call = guard.draft(series, CallForm("all_reduce", size, dtype, "sum"), library, guard.before_call())
    call.blocking, call.inputs = blocking_for((size,), dtype), (_digest(tensor, call.form),)
    return call


def make_small_sum(guard: RankGuard, call: WatchedCall, backend: Any, tensors: list[Any], options: Any) -> Any:
    """Make the call and check it. Returns its work, whose `wait` raises any error again."""
    work = backend.allreduce(tensors, options)
    call.series.issued += 1
    with suppress(RuntimeError):
        call.unchecked = "the library raised an error"
        guard.wait_in(call, work.wait)
        call.unchecked, call.ended, call.outputs = "", time.monotonic(), (_digest(tensors[0], call.form),)
    guard.submit(call)
    return work


def _digest(tensor: Any, form: CallForm) -> Digest:
    return Digest(form.dtype, 1, form.size, string_at(tensor.data_ptr(), form.size))
