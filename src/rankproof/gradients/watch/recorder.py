"""Installs the watchers, and writes what they see to one trace. In a first run it changes nothing."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankproof.gradients.records import (
    ESSENTIAL,
    End,
    Ending,
    Name,
    Notice,
    Phase,
    TraceRecord,
    Watcher,
    WatcherFault,
    Wrapped,
    frame_record,
)
from rankproof.gradients.watch import calls
from rankproof.gradients.watch.edits import GradientEdits
from rankproof.gradients.watch.loaders import Loaders
from rankproof.gradients.watch.old_torch import saved_tensors
from rankproof.gradients.watch.passes import Passes
from rankproof.gradients.watch.plan import RecordingPlan
from rankproof.gradients.watch.registry import ParameterRegistry, WatchedTensor
from rankproof.gradients.watch.updates import Updates
from rankproof.interception import sites
from rankproof.interception.models import parameters_of
from rankproof.interception.script import delegate

# Where FSDP2 reduces its gradients: from torch 2.6, and before.
_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)


class Recorder:
    """Installs every watcher in this process, and writes their records to the descriptor `file`."""

    def __init__(self, file: int, plan: RecordingPlan, leave: Callable[[Ending], None]) -> None:
        """`leave` does not return. It is called after the last step, or when nothing is left to watch for."""
        self._file, self._plan, self._leave = file, plan, leave
        self._replay_inputs = plan.replay_inputs
        self._pid = os.getpid()
        self._world = int(os.environ["WORLD_SIZE"])
        self._lock = threading.RLock()
        self._ended = False
        self._faulty: set[Watcher] = set()
        self._registry = ParameterRegistry()
        self._edits = GradientEdits(self._registry, self._guard)
        self._loaders = Loaders(self._replay_inputs.batch, self._guard)
        self._updates = Updates(self._registry, plan.mover, self._write, self._guard)
        self._passes = Passes(
            plan, self._registry, self._edits, self._loaders, self._scan_parameters, self._write, self._guard
        )
        self._announced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepping: list[Any] = []
        self._marks = 0
        self._fsdp_slots: tuple[Name, ...] = ()
        self._fsdp_patched = False

    def install(self) -> None:
        with self._guard(Watcher.COLLECTIVES):
            self._kernels = calls.listen(self._hook(Watcher.COLLECTIVES, self._collective))
        with self._guard(Watcher.STEPS):
            register_optimizer_step_pre_hook(self._hook(Watcher.STEPS, self._before_step))
            register_optimizer_step_post_hook(self._hook(Watcher.STEPS, self._after_step))
        with self._guard(Watcher.PASSES):
            self._passes.install()
        with self._guard(Watcher.LOSS):
            saved_tensors.install()
        with self._guard(Watcher.LOADERS):
            self._loaders.install()
        with self._guard(Watcher.REPLAY_INPUTS):
            self._replay_inputs.install(self._guard)
        os.register_at_fork(after_in_child=self._edits.disarm)

    def _hook(self, watcher: Watcher, function: Callable[..., Any]) -> Any:
        """A function as a hook for torch: guarded, and never compiled."""

        def guarded(*args: Any) -> Any:
            with self._guard(watcher):
                return function(*args)

        return torch.compiler.disable(guarded)

    def end(self, how: Ending, text: str = "", site: str = "") -> None:
        """Write the last records. Any thread may call this, and only the first call counts."""
        now = time.time()
        with self._lock:
            if self._ended:
                return
            self._edits.disarm()
            with self._guard(Watcher.LOADERS):
                for epoch in self._loaders.epochs():
                    self._write(epoch)
            size = sum(
                watched.tensor.numel() * watched.tensor.element_size() for watched in self._registry.watched.values()
            )
            self._write(End(how=how, text=sites.encodable(text), site=site, time=now, model_bytes=size))
            self._ended = True

    def notify(self, text: str) -> None:
        self._write(Notice(text=sites.encodable(text)))

    def fault(self, watcher: Watcher, error: Exception) -> None:
        """Records an exception of ours. The script runs on, unless no check is left that could judge it."""
        if watcher not in self._faulty:
            self._write(WatcherFault.of(watcher, error))
            self._faulty.add(watcher)
        if watcher in ESSENTIAL:
            self._leave("broken")

    def _write(self, record: TraceRecord) -> None:
        with self._lock:
            data = memoryview(frame_record(record))
            while data and not self._ended and os.getpid() == self._pid:
                data = data[os.write(self._file, data) :]

    @contextmanager
    def _guard(self, watcher: Watcher) -> Iterator[None]:
        """Record an exception in the block as this watcher's fault, so that it cannot look like the script's."""
        try:
            yield
        except Exception as error:
            self.fault(watcher, error)

    def _scan_parameters(self) -> None:
        """Bring the registry up to date, and record any new DDP wrapper."""
        self._registry.scan()
        for wrapper in self._registry.ddp():
            if wrapper not in self._announced:
                self._announced.add(wrapper)
                reduced = (
                    self._registry.find(parameter)
                    for parameter in wrapper._module_parameters
                    if parameter.requires_grad
                )
                members = tuple(dist.get_process_group_ranks(wrapper.process_group))
                self._write(Wrapped(members=members, names=tuple(parameter.name for parameter in reduced if parameter)))
        with self._guard(Watcher.FSDP):
            self._watch_fsdp()

    def _watch_fsdp(self) -> None:
        """Patch FSDP2's reduction, if it is loaded, to learn which parameters each one carries."""
        fsdp: Any = next((sys.modules[name] for name in _FSDP_MODULES if name in sys.modules), None)
        if fsdp is None or self._fsdp_patched:
            return
        self._fsdp_patched, reduce = True, fsdp.foreach_reduce

        def reduce_named(*args: Any, **kwargs: Any) -> Any:
            with self._guard(Watcher.FSDP):
                found = (self._registry.find(parameter.sharded_param) for parameter in args[0])
                self._fsdp_slots = tuple(parameter.name for parameter in found if parameter)
            try:
                return delegate(reduce, *args, **kwargs)
            finally:
                self._fsdp_slots = ()

        fsdp.foreach_reduce = reduce_named

    def _collective(self, operator: str, arguments: dict[str, Any]) -> None:
        def slots(tensors: list[Any]) -> tuple[Name, ...]:
            return self._fsdp_slots or tuple(
                watched.name for tensor in tensors for watched in self._edits.carried(tensor)
            )

        if call := calls.describe(operator, arguments, self._phase(), self._passes.count, slots):
            self._loaders.calls += 1
            if len(call.members) == self._world and call.op not in ("send", "recv"):
                self._marks += 1
            self._write(call)

    def _phase(self) -> Phase:
        if self._passes.backward_depth:
            return "backward"
        if self._passes.forward_depth:
            return "forward"
        if self._updates.is_open:
            return "step"
        return "forward" if self._passes.awaits_backward else "other"

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Record a step. With a closure, that waits until the closure has made the gradients."""
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return None  # A wrapper's inner optimizer, or a subclass's call of its base.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._record_step(optimizer)
            return None
        called = False

        def closure_then_record() -> Any:
            nonlocal called
            result = delegate(closure)
            if not called:
                called = True
                with self._guard(Watcher.STEPS):
                    self._record_step(optimizer)
            self._edits.disarm()
            return result

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_record}

    def _parameters(self, optimizer: Any) -> list[WatchedTensor]:
        tensors = [tensor for tensor in parameters_of(optimizer) if tensor.requires_grad]
        if optimizer not in self._registry.optimizers or not all(map(self._registry.find, tensors)):
            self._scan_parameters()
        return list(dict.fromkeys(watched for tensor in tensors if (watched := self._registry.find(tensor))))

    def _record_step(self, optimizer: Any) -> None:
        self._edits.disarm()
        parameters = self._parameters(optimizer)
        if any(watched.updates >= self._plan.steps for watched in parameters):
            self._leave("stopped")
        self._updates.begin(optimizer, parameters, self._passes.count, self._marks)
        with self._guard(Watcher.REPLAY_INPUTS):
            self._replay_inputs.step(self._registry)
        if not type(optimizer).__module__.startswith("torch."):
            self._edits.arm()  # It may reduce copies of the gradients itself.

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Forget the gradients that the step used, and leave if the script has made enough steps."""
        self._stepping.pop()
        if self._stepping:
            return
        self._edits.disarm()
        self._updates.finish()
        # DeepSpeed shows its optimizer one group at a time, so those of earlier steps count too.
        trained = [
            *self._registry.trained(),
            *(watched for watched in self._registry.watched.values() if watched.updates),
        ]
        if trained and all(watched.updates >= self._plan.steps for watched in trained):
            self._leave("stopped")
        if any(watched.local for watched in trained) and not self._passes.backward_depth:
            self._edits.arm()
