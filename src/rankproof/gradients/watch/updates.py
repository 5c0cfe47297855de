"""Records each optimizer's step: the parameters and gradients that it finds, and the values that it leaves."""

from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from rankproof.gradients.records import Gradient, Stepped, TraceRecord, Update, Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.probe import WeightMover
from rankproof.gradients.watch.registry import ParameterRegistry, WatchedTensor
from rankproof.gradients.watch.sketch import eps_of, is_varied, sketch
from rankproof.interception import sites
from rankproof.interception.models import parameters_of


class Updates:
    """Call `begin` as a step is about to use its gradients, and `finish` when it has returned."""

    def __init__(
        self, registry: ParameterRegistry, mover: WeightMover | None, write: Callable[[TraceRecord], None], guard: Guard
    ) -> None:
        self._registry, self._mover, self._write, self._guard = registry, mover, write, guard
        self._round, self._passes = -1, -1
        self._trained: list[WatchedTensor] = []
        self._bystanders: list[WatchedTensor] = []

    @property
    def is_open(self) -> bool:
        return bool(self._trained)

    def begin(self, optimizer: Any, parameters: list[WatchedTensor], passes: int, marks: int) -> None:
        if self._passes != passes:
            self._round, self._passes = self._round + 1, passes
        for watched in self._registry.watched.values():
            watched.drop_reshaped_passes()
        trained = {*self._registry.trained(), *parameters}
        self._trained = parameters
        self._bystanders = [
            watched
            for watched in self._registry.watched.values()
            if watched.local and not watched.updates and watched not in trained
        ]
        # A fused optimizer undoes the loss scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        factor = 1.0 if scale is None else 1 / float(scale)
        settings = _settings_by_parameter(optimizer)
        listings = Counter(map(self._registry.find, parameters_of(optimizer)))
        joined = [wrapper for wrapper in self._registry.ddp() if wrapper._join_config.enable]
        by_initial = any(getattr(wrapper, "_divide_by_initial_world_size", True) for wrapper in joined)
        gradients = (
            *(
                self._describe(watched, factor, listings[watched], settings.get(id(watched.tensor), {}))
                for watched in parameters
            ),
            *(self._describe(watched, factor, 0, {}) for watched in self._bystanders),
        )
        self._write(
            Update(
                round=self._round,
                mark=marks,
                passes=passes,
                distributed=dist.is_initialized() and dist.get_world_size() > 1,
                site=sites.site(),
                gradients=gradients,
                join="" if not joined else "initial" if by_initial else "active",
            )
        )
        for watched in parameters:
            watched.updates += 1

    def finish(self) -> None:
        recorded = [*self._trained, *self._bystanders]
        if self._mover:
            with self._guard(Watcher.PROBE):
                for watched in self._trained:
                    self._mover.place(watched)
        elif recorded:
            self._write(Stepped(values=tuple(sketch(watched.tensor) for watched in recorded)))
        for watched in recorded:
            watched.local, watched.reads, watched.scaled_at, watched.clipped_at = {}, [], "", ""
            watched.since = self._round
        self._trained, self._bystanders = [], []

    def _describe(
        self, watched: WatchedTensor, factor: float, listings: int, settings: dict[str, tuple[float, ...]]
    ) -> Gradient:
        tensor, is_trained = watched.tensor, listings > 0
        if watched.is_random is None:
            watched.is_random = is_varied(tensor)
        slopes: tuple[Any, ...] = ()
        if self._mover and is_trained:
            with self._guard(Watcher.PROBE):
                slopes = self._mover.measure(watched, factor)
        return Gradient(
            name=watched.name,
            shape=tuple(tensor.shape),
            eps=eps_of(tensor.dtype),
            managed=watched.managed,
            mesh=watched.mesh,
            listings=listings,
            is_random=watched.is_random,
            first_use=watched.first_use,
            settings=settings,
            value=sketch(tensor),
            slopes=slopes,
            final=sketch(tensor.grad, factor) if is_trained and tensor.grad is not None else None,
            reads=tuple(watched.reads) if is_trained else (),
            local=watched.local,
            since=watched.since,
            scaled_at=watched.scaled_at,
            clipped_at=watched.clipped_at,
        )


def _settings_by_parameter(optimizer: Any) -> dict[int, dict[str, tuple[float, ...]]]:
    """The numeric settings of each parameter's group, by the parameter's id. Its other entries are bookkeeping."""
    found: dict[int, dict[str, tuple[float, ...]]] = {}
    for group in optimizer.param_groups:
        numbers = {key: _as_numbers(group.get(key)) for key in getattr(optimizer, "defaults", ())}
        settings = {str(key): values for key, values in numbers.items() if values}
        found |= dict.fromkeys(map(id, group["params"]), settings)
    return found


def _as_numbers(setting: Any) -> tuple[float, ...]:
    items = setting if isinstance(setting, tuple | list) else (setting,)
    numbers = (item for item in items if isinstance(item, Real) or (torch.is_tensor(item) and item.numel() == 1))
    return tuple(map(float, numbers))
