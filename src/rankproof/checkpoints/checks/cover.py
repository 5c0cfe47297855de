"""Checks that each tensor is covered by its shards exactly once."""

from collections.abc import Iterator

from rankproof.aggregate.cover import check_cover
from rankproof.checkpoints.description import Tensor
from rankproof.checkpoints.results import finding
from rankproof.model.audit import ShardFinding

_LISTED = 8
"""How many gaps, overlaps and overruns of one tensor are reported, of each kind."""


def check_tensor(tensor: Tensor) -> Iterator[ShardFinding]:
    """A finding for each gap, overlap and overrun among a tensor's shards."""
    shards, name, extent = tensor.shards, tensor.name, tensor.extent
    if len(shards) == 1 and shards[0].sizes == extent and not any(shards[0].offsets):
        return
    cover = check_cover(extent, [shard.offsets for shard in shards], [shard.sizes for shard in shards], limit=_LISTED)
    whole = f"{name} is {tensor.dtype.name} {list(tensor.shape)}" + (", cut flat" if tensor.flat is not None else "")
    for gap in () if tensor.has_holes else cover.gaps:
        box = str(gap) if extent else ""
        yield finding("gap", f"no shard holds {name}{box}", whole, tensor=name, box=box)
    for overlap in cover.overlaps:
        first, second = shards[overlap.first], shards[overlap.second]
        box, same = str(overlap.box) if extent else "", (first.offsets, first.sizes) == (second.offsets, second.sizes)
        summary = f"{name}{box} is held twice, by {first.box} in {first.file} and by {second.box} in {second.file}"
        details = [whole]
        if first.file != second.file:
            details.append("such overlaps are left by saving into one folder twice, from different numbers of ranks")
        yield finding("duplicate" if same else "overlap", summary, *details, file=second.file, tensor=name, box=box)
    for overrun in cover.overruns:
        shard = shards[overrun.index]
        summary = f"the shard {shard.box} in {shard.file} reaches outside {name}"
        yield finding("overrun", summary, whole, file=shard.file, tensor=name, box=shard.box)
