"""Stands in for `torch.cuda` and `torch.accelerator`: one GPU for each local rank, on which all work is done at once.

Only the user's code is told of these GPUs. Libraries and torch see none, and so take their own paths for the CPU.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator, nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rankproof.gradients.watch.stand_in.patching import replace
from rankproof.gradients.watch.stand_in.source import is_choice, is_demand
from rankproof.gradients.watch.stand_in.usage import Usage, asking_frame
from rankproof.interception.script import delegate
from rankproof.interception.sites import origin

_NAME = "CPU stand-in"
# An A100's: new enough for bfloat16, and too old for the 8-bit floats that the CPU could not multiply.
_CAPABILITY = (8, 0)
_MULTIPROCESSORS = 108
_NCCL_VERSION = (2, 21, 5)
_WITHOUT_EFFECT = (
    "init synchronize set_stream ipc_collect set_per_process_memory_fraction set_sync_debug_mode "
    "reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached"
).split()
_GAUGES = "utilization memory_usage device_memory_used temperature power_draw clock_rate".split()
# Without a GPU these work in `torch.cuda`, but not in every release of `torch.accelerator`.
_MEMORY_COUNTERS = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved".split()


def patch_runtime(usage: Usage) -> None:
    accelerator = getattr(torch, "accelerator", None)
    _patch_questions(usage, accelerator)
    for name, substitute in _substitutes(usage).items():
        replace(torch.cuda, name, partial(_substitute, usage, substitute))
        replace(accelerator, name, _if_covered(usage, partial(_substitute, usage, substitute)))
    for name in _MEMORY_COUNTERS:
        replace(torch.cuda, name, partial(_once_engaged, usage, _returning(0)))
        replace(accelerator, name, partial(_once_engaged, usage, _returning(0)))
    for module in (torch.cuda, accelerator):
        replace(module, "memory_stats", partial(_once_engaged, usage, lambda *_, **__: defaultdict(int)))
        replace(module, "empty_cache", partial(_once_engaged, usage, _returning(None)))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace(torch.cuda.nvtx, name, partial(_substitute, usage, _returning(0)))
    replace(torch.cuda.nvtx, "range", partial(_annotate, usage))
    for name in ("start", "stop"):
        replace(torch.cuda.profiler, name, partial(_substitute, usage, _returning(None)))
    replace(torch.cuda.nccl, "version", partial(_substitute, usage, _returning(_NCCL_VERSION)))
    _patch_scopes(usage, accelerator)
    _Stream.usage = _Event.usage = usage
    torch.cuda.Stream, torch.cuda.Event = _Stream, _Event


def _patch_questions(usage: Usage, accelerator: Any) -> None:
    """Patch the functions by which a script learns whether there are GPUs."""

    def has_gpus(presumed: bool = False) -> bool:
        frame = asking_frame()
        if origin(frame) != "user":
            return False
        if not usage.engaged and (is_demand(frame) or (presumed and not usage.fell_back and not is_choice(frame))):
            usage.engage()
        usage.fell_back = not usage.engaged
        return usage.engaged

    def is_available(original: Any) -> bool:
        return has_gpus()

    def is_built(original: Any, *args: Any, **kwargs: Any) -> Any:
        return has_gpus() or delegate(original, *args, **kwargs)

    def device_count(original: Any) -> int:
        frame = asking_frame()
        if origin(frame) != "user":
            return 0
        if is_demand(frame):
            usage.engage()
        return _local_ranks()

    def current_accelerator(original: Any, *args: Any, **kwargs: Any) -> Any:
        if has_gpus(presumed=True):
            return torch.device("cuda")
        return None if usage.forced else delegate(original, *args, **kwargs)

    def is_cuda(tensor: Any) -> bool:
        # A branch on it chooses a kernel, and must choose the CPU's.
        frame = asking_frame()
        return bool(really_cuda(tensor) or (usage.engaged and origin(frame) == "user" and is_demand(frame)))

    replace(torch.cuda, "is_available", is_available)
    replace(torch.cuda, "device_count", device_count)
    replace(torch.cuda, "is_bf16_supported", lambda *_, **__: has_gpus(presumed=True))
    replace(dist, "is_nccl_available", is_built)
    replace(torch.backends.cudnn, "is_available", is_built)
    replace(accelerator, "is_available", _if_covered(usage, is_available))
    replace(accelerator, "device_count", _if_covered(usage, device_count))
    replace(accelerator, "current_accelerator", _if_covered(usage, current_accelerator))
    really_cuda = torch.Tensor.is_cuda.__get__
    torch.Tensor.is_cuda = property(is_cuda)


def _substitutes(usage: Usage) -> dict[str, Callable[..., Any]]:
    """What to call in place of each function that raises without a GPU."""
    current = 0

    def set_device(device: Any) -> None:
        nonlocal current
        index = device if device is None or isinstance(device, int) else delegate(torch.device, device).index
        current = current if index is None else index

    def memory(*_: Any, **__: Any) -> tuple[int, int]:
        host = psutil.virtual_memory()
        return host.available, host.total

    def properties(*_: Any, **__: Any) -> SimpleNamespace:
        major, minor = _CAPABILITY
        return SimpleNamespace(
            name=_NAME, major=major, minor=minor, total_memory=memory()[1], multi_processor_count=_MULTIPROCESSORS
        )

    return {
        **dict.fromkeys(_WITHOUT_EFFECT, _returning(None)),
        **dict.fromkeys(_GAUGES, _returning(0)),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), lambda: current),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), memory),
        "stream": lambda stream: _Scope(),
        "is_current_stream_capturing": _returning(False),
        "can_device_access_peer": _returning(True),
        "memory_summary": _returning(""),
        "get_device_name": _returning(_NAME),
        "get_device_capability": _returning(_CAPABILITY),
        "get_device_properties": properties,
        # Tensors that were meant for the GPU draw from the CPU's generator.
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: delegate(torch.set_rng_state, new_state),
        "get_rng_state_all": lambda: [torch.get_rng_state()] * _local_ranks(),
        "set_rng_state_all": lambda new_states: delegate(torch.set_rng_state, new_states[0]),
    }


def _patch_scopes(usage: Usage, accelerator: Any) -> None:
    """Make `with torch.cuda.device(..)` and its like do nothing. They stay classes, which libraries derive from."""

    def enter_or_exit(original: Any, scope: Any, *args: Any) -> Any:
        if scope.idx is None or scope.idx < 0 or not usage.covers_accelerator():
            return delegate(original, scope, *args)
        usage.engage()
        return None

    def index(original: Any, scope: Any, device: Any) -> None:
        # Which GPU does not matter, and without an index torch would ask the driver for the current one.
        delegate(original, scope, 0 if str(device) == "cuda" else device)

    replace(torch.cuda.device, "__init__", index)
    for scope in (torch.cuda.device, getattr(accelerator, "device_index", None)):
        if scope is not None:
            replace(scope, "__enter__", enter_or_exit)
            replace(scope, "__exit__", enter_or_exit)


def _substitute(usage: Usage, substitute: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a call that fails without a GPU."""
    if _may_be_probe(usage, original.__name__):
        return delegate(original, *args, **kwargs)
    if not usage.engaged:
        with suppress(Exception):
            return delegate(original, *args, **kwargs)
        usage.engage()
    return delegate(substitute, *args, **kwargs)


def _may_be_probe(usage: Usage, function: str) -> bool:
    """Whether the caller may be looking for a GPU, and so needs the failure in order to fall back."""
    caller = origin(asking_frame())
    if caller == "inner" and function.startswith("get_device_"):
        return True  # The compiler would go on to describe the GPU, and to tune for it.
    return caller != "user" and not usage.engaged and function != "set_device"


def _annotate(usage: Usage, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `nvtx.range`, which fails only as it is entered, and may decorate a function that never runs."""
    return delegate(original, *args, **kwargs) if _may_be_probe(usage, "range") else _Scope()


def _once_engaged(usage: Usage, substitute: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a function that works without a GPU, and so does not show that the script needs one."""
    return delegate(substitute if usage.engaged else original, *args, **kwargs)


def _if_covered(usage: Usage, handler: Callable[..., Any]) -> Callable[..., Any]:
    def choose(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if usage.covers_accelerator():
            return delegate(handler, original, *args, **kwargs)
        return delegate(original, *args, **kwargs)

    return choose


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


class _Scope(nullcontext[None], ContextDecorator):
    """A context, or a decorator, that does nothing."""


class _Event:
    usage: Usage

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.usage.engage()
        self._seconds = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = _returning(None)


class _Stream(nullcontext[None]):
    usage: Usage
    device = torch.device("cpu")
    cuda_stream = priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.usage.engage()

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = _returning(None)
