"""What DeepSpeed's model and optimizer files hold."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.pickles import PickledCall
from rankproof.checkpoints.containers.torch_files import StorageView, TorchFile, open_saved
from rankproof.checkpoints.description import Checkpoint, Shape
from rankproof.checkpoints.dtypes import WIDENS, to_float32
from rankproof.checkpoints.results import DamageError

STATES = re.compile(
    r"(?P<prefix>bf16_|)(?:zero_pp_rank_(?P<rank>[0-9]{1,9})_)?"
    r"mp_rank_(?P<slice>[0-9]{1,9})_(?P<kind>model|optim)_states\.pt"
)
"""The name of a model or optimizer file. `rank` is data-parallel, and `slice` is the model-parallel rank."""


@dataclass(frozen=True)
class ModelStates:
    """The content of a model file."""

    saved: TorchFile
    module: dict[str, Any]
    groups: tuple[dict[str, Shape], ...] | None
    """The parameters' shapes in each optimizer group. None without ZeRO."""
    buffers: tuple[str, ...]
    frozen: dict[str, Shape]
    frozen_parts: dict[str, Any]
    shared: dict[str, str]
    """For each tied parameter, the one whose values it has."""
    steps: int | None
    updates: int | None
    """The steps that were not skipped."""
    ranks: int | None
    """The number of data-parallel ranks, if it is stored."""
    model_ranks: int


@dataclass(frozen=True)
class OptimizerStates:
    """The content of one rank's optimizer file."""

    file: str
    stage: int
    ranks: tuple[int, ...]
    """The number of ranks that share each group, or one number for all."""
    partitions: tuple[StorageView, ...]
    paddings: tuple[Shape, ...]
    fragments: tuple[dict[str, tuple[int, int]], ...] | None
    """For each group, the start and length of each parameter's part in this rank's partition."""
    steps: tuple[float, ...]


def read_model_states(checkpoint: Checkpoint, file: str) -> ModelStates:
    saved = _open(checkpoint, file)
    state = values.expect(saved.load(), dict, "model state")
    groups = state.get("param_shapes")
    if groups is not None:
        groups = tuple(map(_shapes, [groups] if isinstance(groups, dict) else values.sequence(groups, "param_shapes")))
    shared = values.named(state.get("shared_params") or {}, "shared_params")
    steps, skipped = _count(state.get("global_steps")), _count(state.get("skipped_steps"))
    return ModelStates(
        saved,
        values.named(state.get("module") or {}, "module"),
        groups,
        tuple(
            values.expect(name, str, "buffer") for name in values.sequence(state.get("buffer_names") or (), "buffers")
        ),
        _shapes(state.get("frozen_param_shapes") or {}),
        values.named(state.get("frozen_param_fragments") or {}, "frozen_param_fragments"),
        {name: values.expect(source, str, "shared_params") for name, source in shared.items()},
        steps,
        None if steps is None else steps - (skipped or 0),
        _count(state.get("dp_world_size")),
        _count(state.get("mp_world_size")) or 1,
    )


def read_optimizer_states(checkpoint: Checkpoint, file: str) -> OptimizerStates:
    saved = _open(checkpoint, file)
    state = values.take(saved.load(), "optimizer_state_dict", dict)
    stage = state.get("zero_stage", 1)  # The bf16 optimizer names none, and cuts as stage 1 does.
    stage = values.whole(stage.args[0] if isinstance(stage, PickledCall) and stage.args else stage, "zero_stage", 3)
    counts = state.get("partition_count")
    ranks = tuple(values.whole(n, "partition_count") for n in (counts if type(counts) is list else [counts]))
    if not ranks or 0 in ranks:
        raise DamageError("has no valid partition_count")
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    partitions = tuple(map(saved.plain_view, values.sequence(state.get(key), key)))
    paddings = tuple(
        tuple(values.whole(count, "padding") for count in values.sequence(group, "param_alignment_paddings"))
        for group in values.sequence(state.get("param_alignment_paddings") or (), "param_alignment_paddings")
    )
    mappings = state.get("param_slice_mappings")
    fragments = None if mappings is None else tuple(map(_fragments, values.sequence(mappings, "param_slice_mappings")))
    inner = state.get("optimizer_state_dict" if stage == 3 else "base_optimizer_state")
    return OptimizerStates(file, stage, ranks, partitions, paddings, fragments, _steps(checkpoint, saved, inner))


def _open(checkpoint: Checkpoint, file: str) -> TorchFile:
    """Open a file of states, and check that it was written under the rank that its name gives."""
    saved = open_saved(checkpoint, file)
    written, named = STATES.match(f"{saved.written_as}.pt"), STATES.fullmatch(file.rpartition("/")[2])
    if written and named and written.group("rank", "slice", "kind") != named.group("rank", "slice", "kind"):
        raise DamageError(f"was written as {written[0]}, and has been copied or renamed", "misplaced")
    return saved


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 62 else None


def _shapes(group: object) -> dict[str, Shape]:
    return {name: values.shape(shape) for name, shape in values.named(group, "param_shapes").items()}


def _fragments(group: object) -> dict[str, tuple[int, int]]:
    fragments = {}
    for name, address in values.named(group, "param_slice_mappings").items():
        fields = values.expect(values.expect(address, PickledCall, "fragment").state, dict, "fragment")
        fragments[name] = (values.whole(fields.get("start"), "start"), values.whole(fields.get("numel"), "numel"))
    return fragments


def _steps(checkpoint: Checkpoint, saved: TorchFile, optimizer: object) -> tuple[float, ...]:
    """Every step counter of an optimizer. Torch's count in each parameter's state, and fused ones in each group."""
    if not isinstance(optimizer, dict):
        return ()
    states, groups = optimizer.get("state"), optimizer.get("param_groups")
    holders = [*(states.values() if isinstance(states, dict) else ()), *(groups if isinstance(groups, list) else ())]
    steps: list[float] = []
    for step in (holder.get("step") for holder in holders if isinstance(holder, dict)):
        if (count := _count(step)) is not None:
            steps.append(count)
        elif isinstance(step, PickledCall) and (view := saved.view(step)) and view.count == 1:
            steps += sample(checkpoint, view, 0, 1)
    return tuple(steps)


def sample(checkpoint: Checkpoint, view: StorageView, first: int, count: int) -> list[float]:
    """Read `count` values of a view, from `first`. Gives none unless it is dense and of a type that float32 holds."""
    if view.dtype.name not in ("float32", *WIDENS) or view.strides is not None or first + count > view.count:
        return []
    with checkpoint.folder.open(view.record.file) as (read, _):
        content = read(view.record.start + (view.first + first) * view.dtype.size, count * view.dtype.size)
    return [float(value) for value in to_float32(view.dtype, np.frombuffer(content, f"V{view.dtype.size}"))]
