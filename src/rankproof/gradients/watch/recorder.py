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
    Fault,
    Gradient,
    Name,
    Record,
    Term,
    Update,
    Watcher,
    Wrapped,
    frame,
)
from rankproof.gradients.watch import calls, sites
from rankproof.gradients.watch.blame import delegate
from rankproof.gradients.watch.census import Census, Watched
from rankproof.gradients.watch.edits import Edits
from rankproof.gradients.watch.loaders import Loaders
from rankproof.gradients.watch.losses import Loss
from rankproof.gradients.watch.old_torch import describes_outputs, saved_tensors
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
from rankproof.gradients.watch.tape import Tape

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
    def __init__(self, file: int, steps: int, tape: Tape, leave: Callable[[Ending], None]) -> None:
        """`leave` does not return. It is called after `steps` optimizer steps, or when nothing is left to watch for."""
        self._file, self._steps, self._tape, self._leave = file, steps, tape, leave
        self._pid = os.getpid()
        self._world = int(os.environ["WORLD_SIZE"])
        self._lock = threading.RLock()
        self._ended = False
        self._faulty: set[Watcher] = set()
        self._census = Census()
        self._edits = Edits(self._census, self._guard)
        self._loaders = Loaders(tape.batch, self._guard)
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
        with self._guard("the collectives"):
            self._kernels = calls.listen(self._hook("the collectives", self._collective))
        with self._guard("the optimizer's steps"):
            register_optimizer_step_pre_hook(self._hook("the optimizer's steps", self._before_step))
            register_optimizer_step_post_hook(self._hook("the optimizer's steps", self._after_step))
        with self._guard("the forward and backward passes"):
            self._watch_passes()
        with self._guard("the loss"):
            saved_tensors.install()
        with self._guard("the data loaders"):
            self._loaders.install()
        with self._guard("the replay's inputs"):
            self._tape.install(self._guard)
        os.register_at_fork(after_in_child=self._edits.disarm)

    def _hook(self, watcher: Watcher, function: Callable[..., Any]) -> Any:
        def guarded(*args: Any) -> Any:
            with self._guard(watcher):
                return function(*args)

        return torch.compiler.disable(guarded)

    def _watch_passes(self) -> None:
        call, run = torch.nn.Module._call_impl, torch.autograd._engine_run_backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._in_backward:
                return delegate(call, module, *args, **kwargs)
            with self._guard("the forward and backward passes"):
                self._before_forward(module, args, kwargs)
            if not self._in_forward:
                with self._guard("the replay's inputs"):
                    args, kwargs = self._tape.forward(self._census, module, args, kwargs)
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
        """Any thread may call this. Only the first call counts."""
        now = time.time()
        with self._lock:
            if self._ended:
                return
            self._disarm_edits()
            with self._guard("the data loaders"):
                for epoch in self._loaders.epochs():
                    self._write(epoch)
            size = sum(each.tensor.numel() * each.tensor.element_size() for each in self._census.watched.values())
            self._write(End(how=how, text=sites.printable(text), time=now, model_bytes=size))
            self._ended = True

    def fault(self, watcher: Watcher, error: Exception) -> None:
        """Records an exception of ours. The script runs on, unless no check is left that could judge it."""
        if watcher not in self._faulty:
            self._write(Fault.of(watcher, error))
            self._faulty.add(watcher)
        if watcher in ESSENTIAL:
            self._leave("broken")

    def _write(self, record: Record) -> None:
        with self._lock:
            data = memoryview(frame(record))
            while data and not self._ended and os.getpid() == self._pid:
                data = data[os.write(self._file, data) :]

    @contextmanager
    def _guard(self, watcher: Watcher) -> Iterator[None]:
        """A fault of ours must not look like one of the script's."""
        try:
            yield
        except Exception as error:
            self.fault(watcher, error)

    def _arm_edits(self) -> None:
        with self._guard("changes to gradients"):
            self._edits.arm()

    def _disarm_edits(self) -> None:
        with self._guard("changes to gradients"):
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
        outermost = not self._in_backward
        loss, value = None, None
        roots = tuple(root for root in roots if isinstance(root, torch.Tensor))
        if not all(map(has_values, roots)):
            yield
            return
        if outermost:
            self._disarm_edits()
            self._recording, self._eps = not differentiable, 0.0
            self._passes += not differentiable
        if self._recording:
            with self._guard("the forward and backward passes"), unseen():
                self._hook_leaves(roots)
                if outermost and all(root.numel() == 1 and is_whole(root) for root in roots):
                    value = sum(float(local(root).real) for root in roots)
            if outermost:
                with self._guard("the loss"), unseen():
                    loss = Loss(roots, self._guard)
        self._in_backward += 1
        try:
            yield
        finally:
            self._in_backward -= 1
        if outermost and self._recording:
            self._recording = False
            with self._guard("the forward and backward passes"):
                self._after_backward(loss, value)

    def _hook_leaves(self, roots: tuple[Any, ...]) -> None:
        pending = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen, leaves = set(pending), []
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif self._tape.running:
                self._note_precision(node)
            for below, _ in node.next_functions:
                if below is not None and below not in seen:
                    seen.add(below)
                    pending.append(below)
        new = [leaf for leaf in leaves if leaf not in self._hooked]
        if not self._census.watched or any(
            isinstance(leaf, torch.nn.Parameter) and not self._census.find(leaf) for leaf in new
        ):
            self._take_census()
        for leaf in new:
            self._hooked[leaf] = True
            if watched := self._census.find(leaf):
                self._hook_first(leaf, watched)

    def _note_precision(self, node: Any) -> None:
        def note(outputs: Any) -> None:
            with self._guard("the replay's inputs"):
                self._eps = max([self._eps, *(eps_of(output.dtype) for output in outputs if output is not None)])

        if describes_outputs(node):
            note(node._input_metadata)
        else:
            node.register_prehook(note)  # A gradient has the dtype of its output.

    def _hook_first(self, leaf: Any, watched: Watched) -> None:
        def arrived(gradient: Any) -> None:
            with self._guard("the forward and backward passes"):
                is_one = gradient is not None and has_values(gradient) and gradient.shape == watched.tensor.shape
                if self._recording and is_one:
                    piece, before = sketch(gradient), watched.local.get(self._passes)
                    watched.local[self._passes] = added(before, piece) if before else piece
                    watched.reads.clear()

        ours = leaf.register_hook(torch.utils.hooks.unserializable_hook(arrived)).id
        # The script's own hooks may scale or reduce the gradient, so they go after ours.
        for key in [key for key in leaf._backward_hooks if key != ours]:
            leaf._backward_hooks[key] = leaf._backward_hooks.pop(key)

    def _take_census(self) -> None:
        self._census.take()
        for wrapper in self._census.ddp():
            if wrapper not in self._announced:
                self._announced.add(wrapper)
                reduced = (self._census.find(each) for each in wrapper._module_parameters if each.requires_grad)
                members = tuple(dist.get_process_group_ranks(wrapper.process_group))
                self._write(Wrapped(members=members, names=tuple(each.name for each in reduced if each)))
        with self._guard("FSDP's reductions"):
            self._watch_fsdp()

    def _watch_fsdp(self) -> None:
        fsdp: Any = next((sys.modules[name] for name in _FSDP_MODULES if name in sys.modules), None)
        if fsdp is None or self._fsdp_patched:
            return
        self._fsdp_patched, reduce = True, fsdp.foreach_reduce

        def reduce_named(*args: Any, **kwargs: Any) -> Any:
            with self._guard("FSDP's reductions"):
                found = (self._census.find(each.sharded_param) for each in args[0])
                self._fsdp_slots = tuple(each.name for each in found if each)
            try:
                return delegate(reduce, *args, **kwargs)
            finally:
                self._fsdp_slots = ()

        fsdp.foreach_reduce = reduce_named

    def _after_backward(self, loss: Loss | None, value: float | None) -> None:
        forward, self._forward = self._forward, _Forward()
        self._loaders.note_training()
        wrappers = self._census.ddp()
        ddp: Literal["", "synced", "no_sync", "bypassed", "late"] = ""
        if forward.synced is not None:
            late = len(wrappers) == 1 and wrappers[0].require_backward_grad_sync and not forward.synced
            ddp = "late" if late else "synced" if forward.synced else "no_sync"
        elif wrappers and forward.site:
            ddp = "bypassed"
        terms: tuple[Term, ...] = ()
        with self._guard("the loss"):
            terms = loss.close() if loss else ()
        with self._guard("the replay's inputs"):
            forward.unrepeatable = forward.unrepeatable or self._tape.randomness()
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
            return self._fsdp_slots or tuple(each.name for tensor in tensors for each in self._edits.carried(tensor))

        pending = self._in_forward or self._forward.site
        phase: calls.Phase = "backward" if self._in_backward else "forward" if pending else "other"
        if call := calls.describe(operator, arguments, phase, slots):
            self._marks += len(call.members) == self._world and call.op not in ("send", "recv")
            self._write(call)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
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
                with self._guard("the optimizer's steps"):
                    self._record_step(optimizer)
            self._disarm_edits()
            return result

        if len(args) > 1:
            return (args[0], closure_then_record, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_record}

    def _parameters(self, optimizer: Any) -> list[Watched]:
        tensors = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if optimizer not in self._census.optimizers or not all(map(self._census.find, tensors)):
            self._take_census()
        return list(dict.fromkeys(watched for each in tensors if (watched := self._census.find(each))))

    def _record_step(self, optimizer: Any) -> None:
        self._disarm_edits()
        parameters = self._parameters(optimizer)
        if any(each.updates >= self._steps for each in parameters):
            self._leave("stopped")
        if self._round_passes != self._passes:
            self._round, self._round_passes = self._round + 1, self._passes
        # A fused optimizer undoes the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        factor = 1.0 if scale is None else 1 / float(scale)
        joined = [each for each in self._census.ddp() if each._join_config.enable]
        by_initial = any(getattr(each, "_divide_by_initial_world_size", True) for each in joined)
        self._write(
            Update(
                round=self._round,
                mark=self._marks,
                distributed=dist.is_initialized() and dist.get_world_size() > 1,
                site=sites.site(),
                gradients=tuple(_describe(each, factor) for each in parameters),
                join="" if not joined else "initial" if by_initial else "active",
            )
        )
        for each in parameters:
            each.updates += 1
            each.since = self._round
        with self._guard("the replay's inputs"):
            self._tape.step(self._census)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        for each in self._parameters(optimizer):
            each.local, each.reads, each.scaled_at, each.clipped_at = {}, [], "", ""
        trained = list(self._census.trained())
        if trained and all(each.updates >= self._steps for each in trained):
            self._leave("stopped")
        if any(each.local for each in trained) and not self._in_backward:
            self._arm_edits()


def _describe(watched: Watched, factor: float) -> Gradient:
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
