"""Counts the optimizer's steps, and every few steps measures the weights that should be equal on several ranks."""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from rankproof.interception import sites
from rankproof.interception.models import ddp_replicas, named_tensors, outermost, parameters_of
from rankproof.interception.objects import instances_of
from rankproof.interception.private import is_named_by
from rankproof.interception.tensors import is_dense, is_dtensor, local, unseen
from rankproof.traffic.checks.calls import CallForm, CallSeries, ReplicaComparison, WatchedCall
from rankproof.traffic.checks.digests import Digest, Wanted, measure
from rankproof.traffic.checks.tallies import WEIGHTS
from rankproof.traffic.job.rank_guard import RankGuard
from rankproof.traffic.watch.torch.arrays import TORCH_ARRAYS
from rankproof.traffic.watch.torch.calls import TorchCalls
from rankproof.traffic.watch.torch.devices import is_host

STEPS_BETWEEN_COMPARISONS = 3
# A mistake in the script shows at once, and a short job should get its comparisons too.
_FIRST_STEPS_COMPARED = 8
_FIRST_SEARCHES = 32
# Local SGD may average its weights only after a step whose gradients it has averaged too.
_SHARED_STEPS_TO_REJOIN = 2

_Source = Literal["ddp", "idle-ddp", "ddp-join", "dtensor", "unknown"]
"""What says that some parameters are replicas."""
_Replicas = dict[tuple[CallSeries, _Source], list[Any]]


class TorchWeights:
    """Follows the optimizers of one rank.

    It holds no reference to a parameter, not even a weak one, which would keep torch from swapping it.
    """

    def __init__(self, guard: RankGuard, calls: TorchCalls) -> None:
        self._guard, self._calls = guard, calls
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each optimizer, the job's step just after it last ran. They are in the order of their first runs."""
        self._updated: set[int] = set()
        """A hash of each list of parameters that was updated since this step began."""
        self._stepping: int | None = None
        """The id of the optimizer that is making the job's step."""
        self._positions: dict[CallSeries, int] = {}
        self._names: dict[int, str] = {}
        self._namings = self._named_in = 0
        """How often the parameters were named, and the step of the last time."""
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._apart: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The DDP wrappers whose ranks have made steps of their own, each with its shared steps since."""
        self._was_finite: dict[int, Any] = {}
        """By a parameter's id, whether it had no infinity before its first update. The flag stays on its device."""

    def before_step(self, optimizer: Any) -> None:
        """Compare the replicas that are due, and wait for the verdict on earlier steps.

        Of several optimizers, the one that comes round again first makes the job's steps. A new optimizer for the same
        parameters takes the old one's turn.
        """
        step, parameters = self._guard.log.step, parameters_of(optimizer)
        if optimizer not in self._steps:
            is_successor = _hash_of(parameters) in self._updated
            has_turn = self._stepping is None and (step == 1 or is_successor)
            self._steps[optimizer] = step if has_turn else step - 1
            if not is_successor:  # Their ids may have been those of an earlier model's.
                for tensor in parameters:
                    self._was_finite.pop(id(tensor), None)
            if self._named_in != step:  # Some scripts have an optimizer for each parameter.
                self._name_parameters()
        self._note_infinities(parameters)
        self._note_local_steps(optimizer)
        if self._steps[optimizer] != step or self._stepping == id(optimizer):
            return
        self._stepping = id(optimizer)
        self._compare_due_replicas()
        self._guard.before_step()

    def after_step(self, optimizer: Any) -> None:
        if self._stepping == id(optimizer):
            self._guard.log.step, self._stepping = self._guard.log.step + 1, None
            self._updated.clear()
        self._steps[optimizer] = self._guard.log.step
        self._updated.add(_hash_of(parameters_of(optimizer)))

    def ruined_parameters(self) -> list[str]:
        """The names of those that are no longer finite.

        This waits for the device, so it is asked only after a call has carried a NaN or an infinity.
        """

        def is_ruined(tensor: Any) -> Any:
            held = local(tensor)
            return held.isnan().any() | (held.isinf().any() & self._was_finite.get(id(tensor), False))

        with unseen():
            # All are queued before the first is read, so that the device is drained only once.
            flags = [(self._name(tensor), is_ruined(tensor)) for tensor in self._trained() if _is_plain(tensor)]
            return [name for name, flag in flags if flag]

    def _note_infinities(self, parameters: list[Any]) -> None:
        """Note which of any new parameters hold infinities from the start, as the transitions of a CRF are meant to."""
        if new := [tensor for tensor in parameters if id(tensor) not in self._was_finite]:
            with unseen():
                for tensor in filter(_is_plain, new):
                    self._was_finite[id(tensor)] = ~local(tensor).detach().isinf().any()

    def _compare_due_replicas(self) -> None:
        due, idle = self._due_groups()
        if not due and not idle:
            return
        digests: dict[int, Digest] = {}
        for (group, source), parameters in self._replicas(due).items():
            if group in due:
                self._compare(group, group.issued, source, parameters, digests)
            elif group in idle and source == "ddp":
                self._compare(group, self._guard.log.step, "idle-ddp", parameters, digests)

    def _note_local_steps(self, optimizer: Any) -> None:
        for wrapper in self._wrappers:
            if _trains_apart(wrapper, optimizer):
                self._apart[wrapper] = 0
            elif wrapper in self._apart and _updates(optimizer, wrapper):
                self._apart[wrapper] += 1
                if self._apart[wrapper] == _SHARED_STEPS_TO_REJOIN:
                    del self._apart[wrapper]

    def _due_groups(self) -> tuple[set[CallSeries], set[CallSeries]]:
        """The groups whose replicas are to be compared now: those that made calls in this step, and those that did not.

        The count of a group's calls decides, since that is the same on its ranks even if one has run out of data.
        Without calls only the step can, as when a script trains the module inside a DDP wrapper.
        """
        step, period = self._guard.log.step, STEPS_BETWEEN_COMPARISONS * self._guard.options.every
        due: set[CallSeries] = set()
        idle: set[CallSeries] = set()
        for group in list(self._calls.groups.values()):
            series = group.series
            calls_in_step = series.issued - self._positions.get(series, 0)
            self._positions[series] = series.issued
            count = series.issued // calls_in_step if calls_in_step else step
            if step <= _FIRST_STEPS_COMPARED or count % period == 0:
                (due if calls_in_step else idle).add(series)
        return due, idle

    def _trained(self) -> Iterator[Any]:
        """The parameters of the optimizers in use. One that is done with may be collected sooner on some ranks."""
        seen = set()
        for optimizer in [optimizer for optimizer, step in self._steps.items() if step >= self._guard.log.step - 1]:
            tensors = parameters_of(optimizer)
            if any(id(tensor) not in self._names for tensor in tensors):
                self._name_parameters()
            # Some scripts fill their groups from a set, in another order on each rank.
            for tensor in sorted(tensors, key=self._name):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield tensor

    def _replicas(self, groups: set[CallSeries]) -> _Replicas:
        """Parameters that nothing declares are tried on each of these groups."""
        trained = list(self._trained())
        owners = {id(tensor): wrapper for wrapper in self._wrappers for tensor in ddp_replicas(wrapper)}
        replicas: _Replicas = defaultdict(list)

        def add(group: Any, source: _Source, *tensors: Any) -> None:
            if (watched := self._calls.group_of(group)) is not None:
                replicas[watched.series, source] += filter(self._is_compared, tensors)

        for wrapper in dict.fromkeys(owners[id(tensor)] for tensor in trained if id(tensor) in owners):
            if wrapper in self._apart:
                self._guard.note("a DDP model's weights were not compared while its ranks made steps of their own")
            else:
                add(wrapper.process_group, "ddp-join" if wrapper._join_config.enable else "ddp", *ddp_replicas(wrapper))
        for tensor in trained:
            if is_dtensor(tensor):
                for axis, placement in enumerate(tensor.placements):
                    if placement.is_replicate() and tensor.device_mesh.get_coordinate() is not None:
                        add(tensor.device_mesh.get_group(axis), "dtensor", tensor)
            elif id(tensor) not in owners and self._is_compared(tensor):
                for series in groups:
                    replicas[series, "unknown"].append(tensor)
        return {key: tensors for key, tensors in replicas.items() if tensors}

    def _is_compared(self, tensor: Any) -> bool:
        is_private = any(is_named_by(self._name(tensor), pattern) for pattern in self._guard.options.private)
        return _is_plain(tensor) and not is_private

    def _compare(
        self, group: CallSeries, number: int, source: _Source, parameters: list[Any], digests: dict[int, Digest]
    ) -> None:
        """Submit one comparison. `digests` has the parameters that were measured for another, by their ids."""
        log, names = self._guard.log, tuple(map(self._name, parameters))
        with unseen():
            tensors = [local(tensor) for tensor in parameters]
        devices = {tensor.device for tensor in tensors if not is_host(tensor.device)}
        if len(devices) > 1:
            self._guard.note("a model that lies on several devices of one rank was not compared with its replicas")
            return
        # A rank that has sat out some steps under `join` has another optimizer state, and may part from the rest.
        moment = (group.issued, log.step if source == "ddp-join" else 0)
        layout = (names, [tensor.nbytes for tensor in tensors], moment)
        form = CallForm(WEIGHTS, layout=zlib.crc32(repr(layout).encode()))
        is_repeatable = not devices or torch.are_deterministic_algorithms_enabled()
        may_drift = source in ("dtensor", "unknown") and not is_repeatable
        series = self._guard.series(f"{group.key}/{WEIGHTS}/{source}", group.members)
        call = WatchedCall(series, number, form, log.step, sites.site())
        call.comparison = ReplicaComparison(
            names, "inferred" if source == "unknown" else "declared", may_drift, source == "idle-ddp"
        )
        for parameter, tensor in zip(parameters, tensors, strict=True):
            if id(parameter) not in digests:
                digests[id(parameter)] = measure(TORCH_ARRAYS, tensor, 1, Wanted(checksums=True))
        call.outputs = [digests[id(parameter)] for parameter in parameters]
        self._calls.queue.submit(call, devices.pop() if devices else tensors[0].device)

    def _name_parameters(self) -> None:
        """Searching the heap is slow, so a script that makes an optimizer in every step gets ever fewer searches."""
        self._namings, self._named_in = self._namings + 1, self._guard.log.step
        if self._namings <= _FIRST_SEARCHES or self._namings.bit_count() == 1:
            self._find_models()
        for optimizer in list(self._steps):
            for index, tensor in enumerate(parameters_of(optimizer)):
                self._names.setdefault(id(tensor), f"the optimizer's tensor {index}")

    def _find_models(self) -> None:
        modules = [module for module in instances_of(torch.nn.Module) if "_modules" in vars(module)]
        self._wrappers |= [module for module in modules if isinstance(module, DistributedDataParallel)]
        # A module may belong to several models. The longest name wins, whatever the order in which they are found.
        named = [pair for root in outermost(modules) for pair in named_tensors(root)]
        self._names = {id(tensor): name for name, tensor in sorted(named, key=lambda pair: (len(pair[0]), pair[0]))}
        for pattern in self._guard.options.private:
            if not any(is_named_by(name, pattern) for name in self._names.values()):
                self._guard.note(f"--private {sites.encodable(pattern)} names no parameter, on at least one rank")

    def _name(self, tensor: Any) -> str:
        return sites.encodable(self._names.get(id(tensor), "a parameter"))


def _hash_of(parameters: list[Any]) -> int:
    return hash(tuple(map(id, parameters)))


def _is_plain(parameter: Any) -> bool:
    """Whether this rank's part of it is an ordinary tensor, whose memory has not been freed."""
    held = local(parameter)
    is_ordinary = is_dense(held) and type(held) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and bool(held.untyped_storage().nbytes())


def _trains_apart(wrapper: Any, optimizer: Any) -> bool:
    """Whether this is local SGD: a step after `no_sync`, or torch's own optimizer or hook for it."""
    has_hook = any(hasattr(state, "start_localSGD_iter") for _, state in wrapper._comm_hooks)
    if has_hook or hasattr(optimizer, "averager"):
        return True
    # A forward pass without gradients clears that flag too, as when a GAN's other half trains.
    return not wrapper.require_forward_param_sync and _updates(optimizer, wrapper)


def _updates(optimizer: Any, wrapper: Any) -> bool:
    own = set(map(id, ddp_replicas(wrapper)))
    return any(id(tensor) in own and tensor.grad is not None for tensor in parameters_of(optimizer))
