"""Finds the script's models and optimizers, and gives each parameter a name that means the same on every rank."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankproof.gradients.records import Name, Sketch
from rankproof.interception import sites
from rankproof.interception.models import ddp_replicas, named_tensors, outermost
from rankproof.interception.tensors import is_dtensor


@dataclass(eq=False)
class WatchedTensor:
    """A parameter or buffer, and what has happened to its gradient since its last update."""

    tensor: Any
    name: Name
    managed: Literal["", "ddp", "ignored", "fsdp", "dtensor"] = ""
    mesh: tuple[int, ...] = ()
    is_random: bool | None = None
    first_use: int = -1
    local: dict[int, Sketch] = field(default_factory=dict)
    local_shape: tuple[int, ...] = ()
    reads: list[Sketch] = field(default_factory=list)
    scaled_at: str = ""
    clipped_at: str = ""
    updates: int = 0
    since: int = -1

    def drop_reshaped_passes(self) -> None:
        """Forget gradients of another shape than it has now: FSDP1 and ZeRO swap a tensor's data for a shard."""
        if self.local and self.local_shape != tuple(self.tensor.shape):
            self.local = {}


class ParameterRegistry:
    """The script's parameters, buffers, optimizers and DDP wrappers, as the last `scan` found them."""

    def __init__(self) -> None:
        self.watched: dict[int, WatchedTensor] = {}
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.wrappers: list[weakref.ref[Any]] = []
        self._unsharded: dict[int, Any] = {}
        self._owners: Counter[str] = Counter()
        self._named: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def find(self, tensor: Any) -> WatchedTensor | None:
        """The entry for a tensor. FSDP computes with a whole copy of each sharded parameter, which stands for it."""
        if (owner := self._unsharded.get(id(tensor))) is not None and owner._unsharded_param is tensor:
            tensor = owner.sharded_param
        return self.watched.get(id(tensor))

    def ddp(self) -> list[Any]:
        """The DistributedDataParallel wrappers that are still alive."""
        return [wrapper for reference in self.wrappers if (wrapper := reference()) is not None]

    def trained(self) -> Iterator[WatchedTensor]:
        """The parameters that some optimizer updates."""
        for optimizer in self.optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                yield from (
                    watched for tensor in group["params"] if tensor.requires_grad and (watched := self.find(tensor))
                )

    def scan(self) -> None:
        """Find and name every model and optimizer in the process.

        It looks through the collector's objects, since copies and unpickled models pass through no constructor.
        """
        modules, sharded = [], []
        for found in gc.get_objects():
            kind = type(found)
            if issubclass(kind, torch.nn.Module) and "_modules" in vars(found):
                modules.append(found)
            elif issubclass(kind, torch.optim.Optimizer):
                self.optimizers.add(found)
            elif kind.__name__ == "FSDPParam":
                sharded.append(found)
        self._unsharded = {
            id(fsdp_param._unsharded_param): fsdp_param
            for fsdp_param in sharded
            if hasattr(fsdp_param, "_unsharded_param")
        }
        self.wrappers = [weakref.ref(module) for module in modules if isinstance(module, DistributedDataParallel)]
        variable_names: dict[int, str] = {}
        for frame in reversed([frame for frame in sites.frames() if sites.origin(frame) == "user"]):
            for name, value in sites.variables(frame):
                variable_names.setdefault(id(value), sites.encodable(name))
        roots = outermost(modules)
        for root in sorted(roots, key=lambda root: (-len(list(root.parameters())), variable_names.get(id(root), "~"))):
            self._name_model(root, variable_names)
        for optimizer in self.optimizers:
            groups = vars(optimizer).get("param_groups", ())
            for index, tensor in enumerate(tensor for group in groups for tensor in group["params"]):
                if self.find(tensor) is None:
                    self._add(
                        tensor,
                        Name(self._unique(variable_names.get(id(tensor), f"the optimizer's tensor {index}")), ""),
                    )
        for fsdp_param in sharded:
            if watched := self.find(fsdp_param.sharded_param):
                watched.managed = "fsdp"
        for wrapper in self.ddp():
            reduced = set(map(id, ddp_replicas(wrapper)))
            members = tuple(dist.get_process_group_ranks(wrapper.process_group))
            for path, tensor in wrapper.module.named_parameters():
                # One that was added after the wrapping is neither.
                if (watched := self.find(tensor)) and id(tensor) in reduced:
                    watched.managed, watched.mesh = "ddp", members
                elif watched and path in wrapper.parameters_to_ignore:
                    watched.managed = "ignored"

    def _name_model(self, root: Any, variable_names: dict[int, str]) -> None:
        """Register a model's new tensors, under the script's variable for it or else its class."""
        new = [(path, tensor) for path, tensor in named_tensors(root) if self.find(tensor) is None]
        if not new:
            return
        inner = root
        while isinstance(inner, DistributedDataParallel) or "_orig_mod" in inner._modules:
            inner = next(inner.children())
        if root not in self._named:
            self._named[root] = self._unique(
                variable_names.get(id(inner)) or variable_names.get(id(root)) or type(inner).__name__
            )
        for path, tensor in new:
            owner = self._unsharded.get(id(tensor))
            self._add(tensor if owner is None else owner.sharded_param, Name(self._named[root], path))

    def _unique(self, owner: str) -> str:
        self._owners[owner] += 1
        return owner if self._owners[owner] == 1 else f"{owner}#{self._owners[owner]}"

    def _add(self, tensor: Any, name: Name) -> None:
        watched = WatchedTensor(tensor, name)
        if is_dtensor(tensor):
            watched.managed, watched.mesh = "dtensor", tuple(tensor.device_mesh.mesh.flatten().tolist())
        self.watched.setdefault(id(tensor), watched)
