"""Records each backward pass, with the forward pass that led to it and the gradients that it gives."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from rankproof.gradients.records import (
    Backward,
    Term,
    TraceRecord,
    Watcher,
)
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.edits import GradientEdits
from rankproof.gradients.watch.hazards import Hazards
from rankproof.gradients.watch.loaders import Loaders
from rankproof.gradients.watch.losses import Loss
from rankproof.gradients.watch.old_torch import describes_outputs
from rankproof.gradients.watch.plan import RecordingPlan
from rankproof.gradients.watch.registry import ParameterRegistry, WatchedTensor
from rankproof.gradients.watch.sketch import added, checksum, eps_of, sketch, volume
from rankproof.interception import sites
from rankproof.interception.script import delegate
from rankproof.interception.tensors import has_values, is_dtensor, is_whole, local, tensors_in, unseen


@dataclass
class _Forward:
    """What has happened since the last backward pass."""

    site: str = ""
    inputs: int = 0
    is_fed_data: bool = True
    volume: float | None = None
    synced: bool | None = None
    """What DDP's flag said as its forward began, if it ran."""
    unrepeatable: str = ""


@dataclass(frozen=True)
class _Root:
    """What a backward pass begins at. The fields are those of `Backward`."""

    loss: float | None = None
    objective: float | None = None
    is_summand: bool = False

    @classmethod
    def of(cls, roots: tuple[Any, ...], seeds: tuple[Any, ...]) -> "_Root":
        if not roots or len(roots) != len(seeds) or not all(map(_is_number, (*roots, *seeds))):
            return cls()
        values = [sketch(root).vector[0] if is_dtensor(root) else float(local(root).real) for root in roots]
        objective = sum(float(value) * float(local(seed).real) for value, seed in zip(values, seeds, strict=True))
        is_summand = not all(map(is_whole, roots))
        return cls(None if is_summand else float(sum(values)), objective, is_summand)


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


class Passes:
    """Follows every module call and backward pass of this process."""

    def __init__(
        self,
        plan: RecordingPlan,
        registry: ParameterRegistry,
        edits: GradientEdits,
        loaders: Loaders,
        scan_parameters: Callable[[], None],
        write: Callable[[TraceRecord], None],
        guard: Guard,
    ) -> None:
        """`scan_parameters` is called when a graph holds a parameter that the registry lacks."""
        self.count = 0
        """How many backward passes have begun."""
        self.forward_depth = self.backward_depth = 0
        """How many module calls, and how many backward passes, are running."""
        self._plan, self._replay_inputs, self._registry = plan, plan.replay_inputs, registry
        self._edits, self._loaders, self._hazards = edits, loaders, Hazards(guard)
        self._scan_parameters, self._write, self._guard = scan_parameters, write, guard
        self._forward = _Forward()
        self._hooked = torch.utils.weak.WeakIdKeyDictionary()
        self._recording = False
        self._eps = 0.0

    @property
    def awaits_backward(self) -> bool:
        """Whether a forward pass with gradients has begun since the last backward pass."""
        return bool(self._forward.site)

    def install(self) -> None:
        """Patch the two functions that every module call and every backward pass go through."""
        call, run = torch.nn.Module._call_impl, torch.autograd._engine_run_backward

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return delegate(call, module, *args, **kwargs)
            if self.backward_depth:
                with self._hazards.module_call(module, (args, kwargs), is_in_backward=True):
                    return delegate(call, module, *args, **kwargs)
            with self._guard(Watcher.PASSES):
                self._before_forward(module, args, kwargs)
            if not self.forward_depth:
                with self._guard(Watcher.REPLAY_INPUTS):
                    args, kwargs = self._replay_inputs.forward(self._registry, module, args, kwargs)
            self.forward_depth += 1
            first_node = torch.autograd._get_sequence_nr()
            try:
                with self._hazards.module_call(module, (args, kwargs), is_in_backward=False):
                    return delegate(call, module, *args, **kwargs)
            finally:
                self.forward_depth -= 1
                if not self.forward_depth:
                    with self._guard(Watcher.REPLAY_INPUTS):
                        self._replay_inputs.after_forward()
                    with self._guard(Watcher.HAZARDS):
                        self._hazards.after_forward(module, (args, kwargs), first_node)

        def run_backward(roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
            differentiable = bool(args[1:2] and args[1])
            if self._plan.shrink != 1 and not (self.backward_depth or differentiable):
                seeds = tuple(seed * self._plan.shrink if _is_number(seed) else seed for seed in seeds)
            with self._backward(tuple(roots), tuple(seeds), differentiable, kwargs.get("accumulate_grad", True)):
                return delegate(run, roots, seeds, *args, **kwargs)

        torch.nn.Module._call_impl = call_module
        torch.autograd._engine_run_backward = run_backward

    def _before_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            self._forward.synced = module.require_backward_grad_sync
        elif isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.training:
            self._forward.unrepeatable = "BatchNorm takes its statistics from each rank's own batch"
        if self.forward_depth:
            return
        self._edits.disarm()
        if not torch.is_grad_enabled():
            self._loaders.note_evaluation()
        elif not self._forward.site:
            self._forward.site, self._forward.inputs = sites.site(), checksum((args, kwargs))
            self._forward.is_fed_data = not any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
            self._forward.volume = volume((args, kwargs))

    @contextmanager
    def _backward(
        self, roots: tuple[Any, ...], seeds: tuple[Any, ...], differentiable: bool, accumulates: bool
    ) -> Iterator[None]:
        """Record the backward pass that runs in the block, unless it is nested or builds a graph of its own."""
        outermost = not self.backward_depth
        loss, start = None, _Root()
        roots = tuple(root for root in roots if isinstance(root, torch.Tensor))
        if is_rehearsal := sites.is_rehearsal():
            self._forward = _Forward()
        if is_rehearsal or not all(map(has_values, roots)):
            yield
            return
        if outermost:
            self._edits.disarm()
            self._recording, self._eps = not differentiable, 0.0
            if not differentiable:
                self.count += 1
        if self._recording:
            with self._guard(Watcher.PASSES), unseen():
                self._hook_leaves(roots)
                if outermost:
                    start = _Root.of(roots, seeds)
            if outermost:
                with self._guard(Watcher.HAZARDS):
                    self._hazards.before_backward()
                with self._guard(Watcher.LOSS), unseen():
                    loss = Loss(roots, self._plan.loss_scale * self._plan.shrink, self._guard)
        self.backward_depth += 1
        try:
            yield
        finally:
            self.backward_depth -= 1
        if outermost and self._recording:
            self._recording = False
            with self._guard(Watcher.PASSES):
                self._after_backward(loss, start, accumulates)

    def _hook_leaves(self, roots: tuple[Any, ...]) -> None:
        """Walk the graph, look at its inputs, and hook each parameter that has no hook of ours yet."""
        pending = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen, leaves = set(pending), []
        first_uses: dict[int, int] = {}
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif self._replay_inputs.running or self._plan.mover:
                self._note_precision(node)
            for below, _ in node.next_functions:
                if hasattr(below, "variable"):
                    first_uses[id(below.variable)] = min(
                        node._sequence_nr(), first_uses.get(id(below.variable), sys.maxsize)
                    )
                if below is not None and below not in seen:
                    seen.add(below)
                    pending.append(below)
        with self._guard(Watcher.HAZARDS):
            self._hazards.check_inputs({node._sequence_nr() for node in seen})
        new = [leaf for leaf in leaves if leaf not in self._hooked]
        if not self._registry.watched or any(
            isinstance(leaf, torch.nn.Parameter) and not self._registry.find(leaf) for leaf in new
        ):
            self._scan_parameters()
        for leaf in new:
            self._hooked[leaf] = True
            if watched := self._registry.find(leaf):
                watched.first_use = first_uses.get(id(leaf), -1)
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
                    piece, before = sketch(gradient), watched.local.get(self.count)
                    watched.local[self.count] = added(before, piece) if before else piece
                    watched.local_shape = tuple(gradient.shape)
                    watched.reads.clear()

        ours = leaf.register_hook(torch.utils.hooks.unserializable_hook(arrived)).id
        # The script's own hooks may scale or reduce the gradient, so they go after ours.
        for key in [key for key in leaf._backward_hooks if key != ours]:
            leaf._backward_hooks[key] = leaf._backward_hooks.pop(key)

    def _after_backward(self, loss: Loss | None, start: _Root, accumulates: bool) -> None:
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
        hazard = None
        with self._guard(Watcher.HAZARDS):
            hazard = self._hazards.after_backward()
        if hazard:
            forward.unrepeatable = "the backward pass may not see what the forward pass saw"
        self._write(
            Backward(
                index=self.count,
                site=sites.site(),
                loss=start.loss,
                objective=start.objective,
                is_summand=start.is_summand,
                accumulates=accumulates,
                is_fed_data=forward.is_fed_data,
                is_compiled=bool(loss and loss.is_compiled),
                terms=terms,
                inputs=forward.inputs,
                volume=forward.volume,
                forward_site=forward.site,
                eps=self._eps,
                loss_eps=loss.eps if loss else 0.0,
                batches=self._loaders.batches,
                ddp=ddp,
                unrepeatable=forward.unrepeatable,
                hazard=hazard,
            )
        )
        self._edits.arm()
