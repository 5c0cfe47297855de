"""Sees what the script does to its gradients between the backward pass and the step.

Clipping, a library's or by hand, must measure a gradient before it changes it. A sketch taken at that moment is
the gradient before clipping.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from rankproof.gradients.records import Watcher
from rankproof.gradients.watch.blame import Guard
from rankproof.gradients.watch.registry import ParameterRegistry, WatchedTensor
from rankproof.gradients.watch.sketch import sketch
from rankproof.interception import sites
from rankproof.interception.script import delegate
from rankproof.interception.tensors import is_dtensor, tensors_in, unseen

_NORMS = frozenset("norm vector_norm matrix_norm pow powsum square".split())
_CLAMPS = frozenset("clamp clip clamp_min clamp_max minimum maximum".split())
_MEASURES = frozenset("dot vdot inner matmul einsum abs std var sign max amax numpy tolist".split()) | _NORMS | _CLAMPS
_SCALES = frozenset("mul div true_divide truediv imul idiv itruediv".split())
_CARRIES = frozenset(
    "get cat concat stack flatten flatten_dense_tensors view reshape ravel contiguous clone detach to float double "
    "half bfloat16 cpu mul rmul div truediv".split()
)
_MOST_READS = 4


def _address(tensor: Any) -> tuple[int, int] | None:
    """A tensor's data pointer and size, by which a gradient is known under any of its aliases."""
    held = tensor._local_tensor if is_dtensor(tensor) else tensor
    plain = type(held) in (torch.Tensor, torch.nn.Parameter) and held.layout == torch.strided
    # The tensors of some devices, such as XLA's, have no address.
    return (held.data_ptr(), held.numel()) if plain and held.numel() and torch._C._has_storage(held) else None


def _owner(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


class GradientEdits(TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that notes where gradients are measured and scaled, and follows their copies."""

    def __init__(self, registry: ParameterRegistry, guard: Guard) -> None:
        super().__init__()
        self._registry = registry
        self._guard = guard
        self._armed = False
        self._busy = False
        self._norm_taken = False
        self._clamped: set[WatchedTensor] = set()
        self._held: dict[tuple[int, int] | None, WatchedTensor] = {}
        self._derived = WeakIdKeyDictionary()
        self._buffers = WeakIdKeyDictionary()
        """What has been copied into each buffer. Any view of one is taken to carry all of that."""

    def arm(self) -> None:
        """Start watching the gradients that now exist. Called after a backward pass."""
        with self._guard(Watcher.GRADIENT_EDITS):
            self._armed, self._norm_taken, self._clamped = True, False, set()
            self._buffers.clear()
            with unseen():
                tensors = [watched for watched in self._registry.watched.values() if watched.tensor.is_leaf]
                self._held = {
                    _address(watched.tensor.grad): watched for watched in tensors if watched.tensor.grad is not None
                }
            stack = torch.overrides._get_current_function_mode_stack()
            # Above a mode of the script's, we would be popped in its place.
            if not self._busy and all(type(mode).__name__ == "DeviceContext" for mode in stack):
                torch.overrides._push_mode(self)

    def disarm(self) -> None:
        """Stop watching, so that forward and backward passes run without the mode's cost."""
        with self._guard(Watcher.GRADIENT_EDITS):
            self._armed = False
            if torch.overrides._get_current_function_mode() is self:
                torch.overrides._pop_mode()

    def carried(self, tensor: Any) -> tuple[WatchedTensor, ...]:
        """The parameters whose gradients a tensor holds, in order."""
        with unseen():
            address = _address(tensor)
            watched = self._held.get(address) if address else None
            if watched and watched.tensor.grad is not None and _address(watched.tensor.grad) == address:
                return (watched,)
            found: tuple[WatchedTensor, ...] = self._derived.get(tensor) or self._buffers.get(_owner(tensor), ())
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self._armed:
            self._busy, before = True, self._busy
            try:
                return delegate(func, *args, **(kwargs or {}))
            finally:
                self._busy = before
        spelled = getattr(func, "__name__", "")
        name = spelled.removeprefix("_foreach_").removeprefix("linalg_").strip("_")
        sources: list[WatchedTensor] = []
        with self._guard(Watcher.GRADIENT_EDITS):
            if name in _MEASURES or name in _SCALES or name in _CARRIES or name == "copy":
                sources = [watched for tensor in tensors_in(args) for watched in self.carried(tensor)]
            if name in _MEASURES or (name == "mul" and len(sources) == 2 and sources[0] is sources[1]):
                self._measured(sources)
                self._norm_taken |= name in _NORMS
                self._clamped.update(sources if name in _CLAMPS else ())
                sources = []
            elif name in _SCALES:
                self._scaled(sources)
        self._busy = True
        try:
            result = delegate(func, *args, **(kwargs or {}))
        finally:
            self._busy = False
        with self._guard(Watcher.GRADIENT_EDITS), unseen():
            if name == "set" and (watched := self._registry.find(args[0])) and watched.tensor.grad is not None:
                self._held[_address(watched.tensor.grad)] = watched
            elif sources and name in _CARRIES and name != "get" and isinstance(result, torch.Tensor):
                self._derived[result] = tuple(sources)
            elif sources and name == "copy" and isinstance(result, torch.Tensor):
                buffer = _owner(result)
                self._buffers[buffer] = tuple(dict.fromkeys((*self._buffers.get(buffer, ()), *sources)))
        return result

    def _measured(self, sources: list[WatchedTensor]) -> None:
        """Sketch these gradients as they are now, since the script may be about to clip them."""
        for watched in dict.fromkeys(sources):
            # A clamp is often two calls, with a half-clipped gradient between them.
            if watched.tensor.grad is not None and watched not in self._clamped:
                piece = sketch(watched.tensor.grad)
                if not watched.reads or piece != watched.reads[-1]:
                    watched.reads[_MOST_READS - 1 :] = [piece]
                watched.clipped_at = watched.clipped_at or sites.site()

    def _scaled(self, sources: list[WatchedTensor]) -> None:
        """Note where these gradients are scaled, which counts as clipping once they have been measured."""
        site = sites.site() if sources else ""
        if self._norm_taken:
            # The norm may be of a copy that was not followed, or leave out what another rank counts.
            self._measured([watched for watched in sources if not watched.reads])
        for watched in sources:
            if watched.reads:
                watched.clipped_at = site
            else:
                watched.scaled_at = site
