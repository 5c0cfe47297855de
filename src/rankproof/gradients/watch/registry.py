"""Finds the script's models and optimizers, and gives each parameter a name that means the same on every rank."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from rankproof.gradients.records import Name, Sketch
from rankproof.gradients.watch import sites
from rankproof.gradients.watch.sketch import is_dtensor

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(eq=False)
class WatchedTensor:
    """A parameter or buffer, and what has happened to its gradient since its last update."""

    tensor: Any
    name: Name
    managed: Literal["", "ddp", "ignored", "fsdp", "dtensor"] = ""
    local: dict[int, Sketch] = field(default_factory=dict)
    reads: list[Sketch] = field(default_factory=list)
    scaled_at: str = ""
    clipped_at: str = ""
    updates: int = 0
    since: int = -1


class ParameterRegistry:
    def __init__(self) -> None:
        self.watched: dict[int, WatchedTensor] = {}
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.wrappers: list[weakref.ref[Any]] = []
        self._unsharded: dict[int, Any] = {}
        self._owners: Counter[str] = Counter()
        self._named: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def find(self, tensor: Any) -> WatchedTensor | None:
        """FSDP computes with a whole copy of each sharded parameter, which stands for it."""
        if (owner := self._unsharded.get(id(tensor))) is not None and owner._unsharded_param is tensor:
            tensor = owner.sharded_param
        return self.watched.get(id(tensor))

    def ddp(self) -> list[Any]:
        return [wrapper for each in self.wrappers if (wrapper := each()) is not None]

    def trained(self) -> Iterator[WatchedTensor]:
        for optimizer in self.optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                yield from (each for p in group["params"] if p.requires_grad and (each := self.find(p)))

    def take(self) -> None:
        """Looks through the collector's objects: copies and unpickled models pass through no constructor."""
        modules, sharded = [], []
        for each in gc.get_objects():
            kind = type(each)
            if issubclass(kind, torch.nn.Module) and "_modules" in vars(each):
                modules.append(each)
            elif issubclass(kind, torch.optim.Optimizer):
                self.optimizers.add(each)
            elif kind.__name__ == "FSDPParam":
                sharded.append(each)
        self._unsharded = {id(each._unsharded_param): each for each in sharded if hasattr(each, "_unsharded_param")}
        self.wrappers = [weakref.ref(each) for each in modules if isinstance(each, DistributedDataParallel)]
        spoken: dict[int, str] = {}
        for frame in reversed([frame for frame in sites.frames() if sites.origin(frame) == "user"]):
            for name, value in sites.variables(frame):
                spoken.setdefault(id(value), sites.printable(name))
        children = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in children]
        for root in sorted(roots, key=lambda root: (-len(list(root.parameters())), spoken.get(id(root), "~"))):
            self._name_model(root, spoken)
        for optimizer in self.optimizers:
            groups = vars(optimizer).get("param_groups", ())
            for index, tensor in enumerate(tensor for group in groups for tensor in group["params"]):
                if self.find(tensor) is None:
                    self._add(tensor, Name(self._unique(spoken.get(id(tensor), f"parameter {index}")), ""))
        for each in sharded:
            if watched := self.find(each.sharded_param):
                watched.managed = "fsdp"
        for wrapper in self.ddp():
            reduced = {id(tensor) for tensor in wrapper._module_parameters}
            for tensor in wrapper.parameters():
                if watched := self.find(tensor):
                    watched.managed = "ddp" if id(tensor) in reduced else "ignored"

    def _name_model(self, root: Any, spoken: dict[int, str]) -> None:
        new = [(path, tensor) for path, tensor in _members(root, "") if self.find(tensor) is None]
        if not new:
            return
        inner = root
        while isinstance(inner, DistributedDataParallel) or "_orig_mod" in inner._modules:
            inner = next(inner.children())
        if root not in self._named:
            self._named[root] = self._unique(spoken.get(id(inner)) or spoken.get(id(root)) or type(inner).__name__)
        for path, tensor in new:
            owner = self._unsharded.get(id(tensor))
            self._add(tensor if owner is None else owner.sharded_param, Name(self._named[root], path))

    def _unique(self, owner: str) -> str:
        self._owners[owner] += 1
        return owner if self._owners[owner] == 1 else f"{owner}#{self._owners[owner]}"

    def _add(self, tensor: Any, name: Name) -> None:
        self.watched.setdefault(id(tensor), WatchedTensor(tensor, name, "dtensor" if is_dtensor(tensor) else ""))


def _members(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, tensor
    for name, child in module.named_children():
        wraps = name in _WRAPPERS or isinstance(module, DistributedDataParallel)
        yield from _members(child, prefix if wraps else f"{prefix}{name}.")
