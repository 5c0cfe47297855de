"""Sees what the script does to its gradients between the backward pass and the step.

Clipping, a library's or by hand, must measure a gradient before it changes it. A sketch taken at that moment is
the gradient before clipping.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from rankproof.gradients.watch import sites
from rankproof.gradients.watch.blame import Guard, delegate
from rankproof.gradients.watch.census import Census, Watched
from rankproof.gradients.watch.sketch import is_dtensor, sketch, tensors_in, unseen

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
    held = tensor._local_tensor if is_dtensor(tensor) else tensor
    plain = type(held) in (torch.Tensor, torch.nn.Parameter) and held.layout == torch.strided
    # The tensors of some devices, such as XLA's, have no address.
    return (held.data_ptr(), held.numel()) if plain and held.numel() and torch._C._has_storage(held) else None


class Edits(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, census: Census, guard: Guard) -> None:
        super().__init__()
        self._census = census
        self._guard = guard
        self._armed = False
        self._busy = False
        self._norm_taken = False
        self._clamped: set[Watched] = set()
        self._held: dict[tuple[int, int] | None, Watched] = {}
        self._derived = WeakIdKeyDictionary()

    def arm(self) -> None:
        self._armed, self._norm_taken, self._clamped = True, False, set()
        with unseen():
            tensors = [each for each in self._census.watched.values() if each.tensor.is_leaf]
            self._held = {_address(each.tensor.grad): each for each in tensors if each.tensor.grad is not None}
        stack = torch.overrides._get_current_function_mode_stack()
        # Above a mode of the script's, we would be popped in its place.
        if not self._busy and all(type(mode).__name__ == "DeviceContext" for mode in stack):
            torch.overrides._push_mode(self)

    def disarm(self) -> None:
        self._armed = False
        if torch.overrides._get_current_function_mode() is self:
            torch.overrides._pop_mode()

    def carried(self, tensor: Any) -> tuple[Watched, ...]:
        """The parameters whose gradients a tensor holds, in order."""
        with unseen():
            address = _address(tensor)
            watched = self._held.get(address) if address else None
            if watched and watched.tensor.grad is not None and _address(watched.tensor.grad) == address:
                return (watched,)
        found: tuple[Watched, ...] = self._derived.get(tensor, ())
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
        sources: list[Watched] = []
        with self._guard("changes to gradients"):
            if name in _MEASURES or name in _SCALES or name in _CARRIES:
                sources = [each for tensor in tensors_in(args) for each in self.carried(tensor)]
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
        with self._guard("changes to gradients"), unseen():
            if name == "set" and (watched := self._census.find(args[0])) and watched.tensor.grad is not None:
                self._held[_address(watched.tensor.grad)] = watched
            elif sources and name in _CARRIES and name != "get" and isinstance(result, torch.Tensor):
                self._derived[result] = tuple(sources)
        return result

    def _measured(self, sources: list[Watched]) -> None:
        for watched in dict.fromkeys(sources):
            # A clamp is often two calls, with a half-clipped gradient between them.
            if watched.tensor.grad is not None and watched not in self._clamped:
                piece = sketch(watched.tensor.grad)
                if not watched.reads or piece != watched.reads[-1]:
                    watched.reads[_MOST_READS - 1 :] = [piece]
                watched.clipped_at = watched.clipped_at or sites.site()

    def _scaled(self, sources: list[Watched]) -> None:
        site = sites.site() if sources else ""
        if self._norm_taken:
            # The norm may be of a copy that was not followed, or leave out what another rank counts.
            self._measured([each for each in sources if not each.reads])
        for watched in sources:
            if watched.reads:
                watched.clipped_at = site
            else:
                watched.scaled_at = site
