"""Joins the DTensors and ShardedTensors that each rank has saved into a file of its own.

A DTensor's offsets are not stored. They follow from each rank's place in the mesh, and the sizes of the earlier parts.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.pickles import PickledCall
from rankproof.checkpoints.containers.torch_files import StorageView, TorchFile
from rankproof.checkpoints.description import Shape, Shard, Tensor
from rankproof.checkpoints.results import DamageError

_CUTS = ("Shard", "_StridedShard")


@dataclass(frozen=True)
class LocalPart:
    """What one rank holds of a tensor."""

    shape: Shape
    """Of the whole tensor."""
    view: StorageView
    offsets: Shape | None = None
    """None for a DTensor."""
    places: tuple[Shape, ...] = ()
    """For each axis of a DTensor, the rank's coordinates in the mesh dimensions that cut it, the coarsest cut first."""
    mesh: tuple[object, ...] = ()
    """The ranks of its mesh."""
    interleaving: tuple[int, ...] = ()
    """For each axis, the parts that other mesh dimensions are said to cut before a strided one does; or 0."""


def read_parts(saved: TorchFile, call: PickledCall) -> list[LocalPart] | None:
    """A rank's parts of a pickled tensor. None if it is not sharded, or not in a way that is known here."""
    if call.name.startswith("_rebuild_parameter") and call.args and isinstance(call.args[0], PickledCall):
        call = call.args[0]
    if not call.name.startswith("_rebuild_from_type") or len(call.args) < 4:
        return None
    _, kind, arguments, state = call.args[:4]
    read = {"DTensor": _read_dtensor, "ShardedTensor": _read_sharded_tensor}.get(getattr(kind, "name", ""))
    try:
        return read and read(saved, values.shape(_item(arguments, 2)), state)
    except DamageError:  # These classes' fields are private, and differ between releases.
        return None


def _item(items: object, place: int) -> Any:
    return next(iter(values.sequence(items, "tensor")[place:]), None)


def _fields(value: object) -> dict[str, Any]:
    """An object's fields. A class with slots pickles them as the second of a pair."""
    state = value.state if isinstance(value, PickledCall) else value
    parts = state if type(state) is tuple else (state,)
    return {key: item for part in parts if isinstance(part, dict) for key, item in part.items()}


def _read_sharded_tensor(saved: TorchFile, shape: Shape, state: object) -> list[LocalPart]:
    parts = []
    for shard in map(_fields, values.sequence(_item(state, 0), "shards")):
        offsets = values.point(_fields(shard.get("metadata")).get("shard_offsets"), "offset")
        view = saved.plain_view(shard.get("tensor"))
        if not len(offsets) == len(view.shape) == len(shape):
            raise DamageError("has a shard with another number of dimensions than its tensor")
        parts.append(LocalPart(shape, view, offsets))
    return parts


def _read_dtensor(saved: TorchFile, shape: Shape, state: object) -> list[LocalPart] | None:
    view, spec = saved.plain_view(_fields(state).get("_local_tensor")), _fields(_fields(state).get("_spec"))
    mesh, placements = _fields(spec.get("mesh")), values.sequence(spec.get("placements"), "placements")
    if mesh.get("_coordinate_on_dim", ()) is None:
        return []  # This rank is not in the mesh.
    coordinates = values.point(mesh.get("_coordinate_on_dim"), "coordinate")
    kinds = [values.expect(placement, PickledCall, "placement").name for placement in placements]
    if len(kinds) != len(coordinates) or {*kinds} - {*_CUTS, "Replicate"}:
        return None
    if len(view.shape) != len(shape):
        return None if view.count else []
    cuts: list[list[int]] = [[] for _ in shape]
    interleaving = [0] * len(shape)
    # A strided shard is one that is cut last, although its mesh dimension comes first: FSDP2 over tensor parallelism.
    for dimension in sorted(range(len(kinds)), key=lambda dimension: kinds[dimension] == "_StridedShard"):
        if kinds[dimension] in _CUTS:
            fields = _fields(placements[dimension])
            axis = values.whole(fields.get("dim"), "axis", len(shape) - 1)
            if interleaving[axis]:
                return None
            cuts[axis].append(dimension)
            interleaving[axis] = values.whole(fields.get("split_factor", 0), "split_factor")
    if not any(interleaving):
        for entry in values.sequence(spec.get("shard_order") or (), "shard_order"):
            axis, order = values.expect(entry, PickledCall, "shard_order").args[:2] or (None, None)
            if list(values.point(order, "shard_order")) != cuts[values.whole(axis, "axis", len(shape) - 1)]:
                return None
    places = tuple(tuple(coordinates[dimension] for dimension in cut) for cut in cuts)
    ranks = values.sequence(mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or (), "mesh")
    return [LocalPart(shape, view, None, places, tuple(rank for rank in ranks if type(rank) is int), (*interleaving,))]


def can_join(parts: list[LocalPart]) -> bool:
    """Whether the parts are known to be of one tensor, each of them a box of it.

    Parts from different meshes may be copies, or different experts or pipeline stages under one name.
    """
    first = parts[0]
    if len({(part.mesh, part.offsets is None, tuple(map(len, part.places))) for part in parts}) > 1:
        return False
    for axis, factor in enumerate(first.interleaving):
        coarser = zip(*(part.places[axis][:-1] for part in parts), strict=True)
        if factor and factor != prod(max(coordinates) + 1 for coordinates in coarser):
            return False
    return True


def join(name: str, parts: list[LocalPart], *, has_holes: bool) -> Tensor:
    """One tensor from its parts. Those that have the same box are a shard and its replicas."""
    first = parts[0]
    for part in parts:
        if (part.shape, part.view.dtype) != (first.shape, first.view.dtype):
            theirs = f"{first.view.dtype.name} {list(first.shape)}"
            what = (
                f"holds a part of {part.view.dtype.name} {list(part.shape)}, but {first.view.record.file} of {theirs}"
            )
            raise DamageError(what, "disagreement", part.view.record.file)
    shards: dict[tuple[Shape, Shape], Shard] = {}
    replicas = []
    for part in _with_offsets(parts):
        shard = part.view.at(part.offsets or ())
        if shard.count and (original := shards.setdefault((shard.offsets, shard.sizes), shard)) is not shard:
            replicas.append((original, shard))
    own = tuple(shards.values())
    return Tensor(name, first.view.dtype, first.shape, own, replicas=tuple(replicas), has_holes=has_holes)


def _with_offsets(parts: list[LocalPart]) -> list[LocalPart]:
    if parts[0].offsets is not None:
        return parts
    starts = []
    for axis in range(len(parts[0].shape)):
        sizes: dict[Shape, int] = defaultdict(int)
        for part in parts:
            sizes[part.places[axis]] = max(sizes[part.places[axis]], part.view.shape[axis])
        order = sorted(sizes)
        starts.append(dict(zip(order, accumulate((sizes[place] for place in order), initial=0), strict=False)))
    return [
        replace(part, offsets=tuple(start[place] for start, place in zip(starts, part.places, strict=True)))
        for part in parts
    ]
