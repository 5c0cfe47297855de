"""Watches forward passes, backward passes and optimizer steps. It adds no collective and changes no value."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankproof.gradients.records import (
    ESSENTIAL,
    Backward,
    End,
    Ending,
    Gradient,
    Name,
    Term,
    TraceRecord,
    Update,
    Watcher,
    WatcherFault,
    Wrapped,
    frame_record,
)
from rankproof.gradients.watch import calls, sites
from rankproof.gradients.watch.blame import delegate
from rankproof.gradients.watch.edits import GradientEdits
from rankproof.gradients.watch.loaders import Loaders
from rankproof.gradients.watch.losses import Loss
from rankproof.gradients.watch.old_torch import describes_outputs, saved_tensors
from rankproof.gradients.watch.registry import ParameterRegistry, WatchedTensor
from rankproof.gradients.watch.replay_inputs import ReplayInputs
from rankproof.gradients.watch.sketch import (
    added,
    checksum,
    eps_of,
    has_values,
    is_whole,
    local,
    sketch,
    unseen,
    volume,
)

# Where FSDP2 reduces its gradients: from torch 2.6, and before.
_FSDP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)


@dataclass
class _Forward:
    """What has happened since the last backward pass."""

    site: str = ""
    inputs: int = 0
    volume: float | None = None
    synced: bool | None = None
    """What DDP's flag said as its forward began, if it ran."""
    unrepeatable: str = ""


class Recorder:
    """Installs every watcher in this process, and writes their records to the descriptor `file`."""

    def __init__(self, file: int, steps: int, replay_inputs: ReplayInputs, leave: Callable[[Ending], None]) -> None:
        """`leave` does not return. It is called after `steps` optimizer steps, or when nothing is left to watch for."""
        self._file, self._steps, self._replay_inputs, self._leave = file, steps, replay_inputs, leave
        self._pid = os.getpid()
        self._world = int(os.environ["WORLD_SIZE"])
        self._lock = threading.RLock()
        self._ended = False
        self._faulty: set[Watcher] = set()
        self._registry = ParameterRegistry()
        self._edits = GradientEdits(self._registry, self._guard)
        self._loaders = Loaders(replay_inputs.batch, self._guard)
        self._forward = _Forward()
        self._hooked = torch.utils.weak.WeakIdKeyDictionary()
        self._announced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_forward = self._in_backward = 0
        self._stepping: list[Any] = []
        self._passes = self._marks = 0
        self._round, self._round_passes = -1, -1
        self._recording = False
        self._eps = 0.0
        self._fsdp_slots: tuple[Name, ...] = ()
        self._fsdp_patched = False

    def install(self) -> None:
        with self._guard(Watcher.COLLECTIVES):
            self._kernels = calls.listen(self._hook(Watcher.COLLECTIVES, self._collective))
        with self._guard(Watcher.STEPS):
            register_optimizer_step_pre_hook(self._hook(Watcher.STEPS, self._before_step))
            register_optimizer_step_post_hook(self._hook(Watcher.STEPS, self._after_step))
        with self._guard(Watcher.PASSES):
            self._watch_passes()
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

    def _watch_passes(self) -> None:
        """Patch the two functions that every module call and every backward pass go through."""
        call, run = torch.nn.Module._call_impl, torch.autograd._engine_run_backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_backward:
                return delegate(call, module, *args, **kwargs)
            with self._guard(Watcher.PASSES):
                self._before_forward(module, args, kwargs)
            if not self._in_forward:
                with self._guard(Watcher.REPLAY_INPUTS):
                    args, kwargs = self._replay_inputs.forward(self._registry, module, args, kwargs)
            self._in_forward += 1
            try:
                return delegate(call, module, *args, **kwargs)
            finally:
                self._in_forward -= 1

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            with self._backward(tuple(roots), differentiable=bool(args[2:3] and args[2])):
                return delegate(run, roots, *args, **kwargs)

        torch.nn.Module._call_impl = call_module
        torch.autograd._engine_run_backward = run_backward

    def end(self, how: Ending, text: str = "") -> None:
        """Write the last records. Any thread may call this, and only the first call counts."""
        now = time.time()
        with self._lock:
            if self._ended:
                return
            self._disarm_edits()
            with self._guard(Watcher.LOADERS):
                for epoch in self._loaders.epochs():
                    self._write(epoch)
            size = sum(
                watched.tensor.numel() * watched.tensor.element_size() for watched in self._registry.watched.values()
            )
            self._write(End(how=how, text=sites.encodable(text), time=now, model_bytes=size))
            self._ended = True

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

    def _arm_edits(self) -> None:
        with self._guard(Watcher.GRADIENT_EDITS):
            self._edits.arm()

    def _disarm_edits(self) -> None:
        with self._guard(Watcher.GRADIENT_EDITS):
            self._edits.disarm()

    def _before_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            self._forward.synced = module.require_backward_grad_sync
        elif isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.training:
            self._forward.unrepeatable = "BatchNorm takes its statistics from each rank's own batch"
        if self._in_forward:
            return
        self._disarm_edits()
        if not torch.is_grad_enabled():
            self._loaders.note_evaluation()
        elif not self._forward.site:
            self._forward.site, self._forward.inputs = sites.site(), checksum((args, kwargs))
            self._forward.volume = volume((args, kwargs))

    @contextmanager
    def _backward(self, roots: tuple[Any, ...], differentiable: bool) -> Iterator[None]:
        """Record the backward pass that runs in the block, unless it is nested or builds a graph of its own."""
        outermost = not self._in_backward
        loss, value = None, None
        roots = tuple(root for root in roots if isinstance(root, torch.Tensor))
        if not all(map(has_values, roots)):
            yield
            return
        if outermost:
            self._disarm_edits()
            self._recording, self._eps = not differentiable, 0.0
            if not differentiable:
                self._passes += 1
        if self._recording:
            with self._guard(Watcher.PASSES), unseen():
                self._hook_leaves(roots)
                if outermost and all(root.numel() == 1 and is_whole(root) for root in roots):
                    value = sum(float(local(root).real) for root in roots)
            if outermost:
                with self._guard(Watcher.LOSS), unseen():
                    loss = Loss(roots, self._guard)
        self._in_backward += 1
        try:
            yield
        finally:
            self._in_backward -= 1
        if outermost and self._recording:
            self._recording = False
            with self._guard(Watcher.PASSES):
                self._after_backward(loss, value)

    def _hook_leaves(self, roots: tuple[Any, ...]) -> None:
        """Walk the graph, and hook each parameter that has no hook of ours yet."""
        pending = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen, leaves = set(pending), []
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif self._replay_inputs.running:
                self._note_precision(node)
            for below, _ in node.next_functions:
                if below is not None and below not in seen:
                    seen.add(below)
                    pending.append(below)
        new = [leaf for leaf in leaves if leaf not in self._hooked]
        if not self._registry.watched or any(
            isinstance(leaf, torch.nn.Parameter) and not self._registry.find(leaf) for leaf in new
        ):
            self._scan_parameters()
        for leaf in new:
            self._hooked[leaf] = True
            if watched := self._registry.find(leaf):
                self._hook_first(leaf, watched)

    def _note_precision(self, node: Any) -> None:
        def note(outputs: Any) -> None:
            with self._guard(Watcher.REPLAY_INPUTS):
                self._eps = max([self._eps, *(eps_of(output.dtype) for output in outputs if output is not None)])

        if describes_outputs(node):
            note(node._input_metadata)
        else:
            node.register_prehook(note)  # A gradient has the dtype of its output.

    def _hook_first(self, leaf: Any, watched: WatchedTensor) -> None:
        """Sketch a parameter's local gradient as it arrives, before any other hook."""

        def arrived(gradient: Any) -> None:
            with self._guard(Watcher.PASSES):
                is_one = gradient is not None and has_values(gradient) and gradient.shape == watched.tensor.shape
                if self._recording and is_one:
                    piece, before = sketch(gradient), watched.local.get(self._passes)
                    watched.local[self._passes] = added(before, piece) if before else piece
                    watched.reads.clear()

        ours = leaf.register_hook(torch.utils.hooks.unserializable_hook(arrived)).id
        # The script's own hooks may scale or reduce the gradient, so they go after ours.
        for key in [key for key in leaf._backward_hooks if key != ours]:
            leaf._backward_hooks[key] = leaf._backward_hooks.pop(key)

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

    def _after_backward(self, loss: Loss | None, value: float | None) -> None:
        forward, self._forward = self._forward, _Forward()
        self._loaders.note_training()
        wrappers = self._registry.ddp()
        ddp: Literal["", "synced", "no_sync", "bypassed", "late"] = ""
        if forward.synced is not None:
            late = len(wrappers) == 1 and wrappers[0].require_backward_grad_sync and not forward.synced
            ddp = "late" if late else "synced" if forward.synced else "no_sync"
        elif wrappers and forward.site:
            ddp = "bypassed"
        terms: tuple[Term, ...] = ()
        with self._guard(Watcher.LOSS):
            terms = loss.close() if loss else ()
        with self._guard(Watcher.REPLAY_INPUTS):
            forward.unrepeatable = forward.unrepeatable or self._replay_inputs.randomness()
        self._write(
            Backward(
                index=self._passes,
                site=sites.site(),
                loss=value,
                terms=terms,
                inputs=forward.inputs,
                volume=forward.volume,
                forward_site=forward.site,
                eps=self._eps,
                loss_eps=loss.eps if loss else 0.0,
                batches=self._loaders.batches,
                ddp=ddp,
                unrepeatable=forward.unrepeatable,
            )
        )
        self._arm_edits()

    def _collective(self, operator: str, arguments: dict[str, Any]) -> None:
        def slots(tensors: list[Any]) -> tuple[Name, ...]:
            return self._fsdp_slots or tuple(
                watched.name for tensor in tensors for watched in self._edits.carried(tensor)
            )

        pending = self._in_forward or self._forward.site
        phase: calls.Phase = "backward" if self._in_backward else "forward" if pending else "other"
        if call := calls.describe(operator, arguments, phase, slots):
            if len(call.members) == self._world and call.op not in ("send", "recv"):
                self._marks += 1
            self._write(call)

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
            self._disarm_edits()
            return result

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_record}

    def _parameters(self, optimizer: Any) -> list[WatchedTensor]:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        if optimizer not in self._registry.optimizers or not all(map(self._registry.find, tensors)):
            self._scan_parameters()
        return list(dict.fromkeys(watched for tensor in tensors if (watched := self._registry.find(tensor))))

    def _record_step(self, optimizer: Any) -> None:
        self._disarm_edits()
        parameters = self._parameters(optimizer)
        if any(watched.updates >= self._steps for watched in parameters):
            self._leave("stopped")
        if self._round_passes != self._passes:
            self._round, self._round_passes = self._round + 1, self._passes
        # A fused optimizer undoes the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        factor = 1.0 if scale is None else 1 / float(scale)
        joined = [wrapper for wrapper in self._registry.ddp() if wrapper._join_config.enable]
        by_initial = any(getattr(wrapper, "_divide_by_initial_world_size", True) for wrapper in joined)
        self._write(
            Update(
                round=self._round,
                mark=self._marks,
                distributed=dist.is_initialized() and dist.get_world_size() > 1,
                site=sites.site(),
                gradients=tuple(_describe(watched, factor) for watched in parameters),
                join="" if not joined else "initial" if by_initial else "active",
            )
        )
        for watched in parameters:
            watched.updates += 1
            watched.since = self._round
        with self._guard(Watcher.REPLAY_INPUTS):
            self._replay_inputs.step(self._registry)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Forget the gradients that the step used, and leave if the script has made enough steps."""
        self._stepping.pop()
        if self._stepping:
            return
        for watched in self._parameters(optimizer):
            watched.local, watched.reads, watched.scaled_at, watched.clipped_at = {}, [], "", ""
        trained = list(self._registry.trained())
        if trained and all(watched.updates >= self._steps for watched in trained):
            self._leave("stopped")
        if any(watched.local for watched in trained) and not self._in_backward:
            self._arm_edits()


def _describe(watched: WatchedTensor, factor: float) -> Gradient:
    tensor = watched.tensor
    return Gradient(
        name=watched.name,
        shape=tuple(tensor.shape),
        eps=eps_of(tensor.dtype),
        managed=watched.managed,
        value=sketch(tensor),
        final=None if tensor.grad is None else sketch(tensor.grad, factor),
        reads=tuple(watched.reads),
        local=watched.local,
        since=watched.since,
        scaled_at=watched.scaled_at,
        clipped_at=watched.clipped_at,
    )
