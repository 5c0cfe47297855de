"""DeepSpeed ZeRO: the fp32 weights, cut from each rank's flat partitions as `zero_to_fp32.py` cuts them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from math import prod

from rankproof.checkpoints.containers.pickles import PickledCall
from rankproof.checkpoints.containers.torch_files import open_saved
from rankproof.checkpoints.description import Checkpoint, Format, Shard, Tensor
from rankproof.checkpoints.dtypes import BY_NAME, WIDENS
from rankproof.checkpoints.folder import Folder, check_name, missing_numbers
from rankproof.checkpoints.formats.zero_files import (
    STATES,
    ModelStates,
    OptimizerStates,
    read_model_states,
    read_optimizer_states,
)
from rankproof.checkpoints.formats.zero_layout import Fragment, flatten, share_of, stage_three
from rankproof.checkpoints.formats.zero_steps import check_steps
from rankproof.checkpoints.results import DamageError, finding

_LATEST = "latest"
_LONGEST_TAG = 4096
_MOST_LOST_RANKS = 64
"""For more missing ranks than this, it is not worked out which parameters lay in their files."""


def has_states(folder: Folder, under: str = "") -> bool:
    return any(STATES.fullmatch(name) for name in folder.names(under))


def has_steps(folder: Folder) -> bool:
    """Whether the folder, or one directly below it, holds model or optimizer states."""
    return has_states(folder) or any(has_states(folder, name) for name in folder.names() if folder.is_folder(name))


def recognise(folder: Folder) -> bool:
    if not folder.has(_LATEST) or folder.is_folder(_LATEST):
        return has_states(folder)
    try:
        return has_steps(folder) or folder.has("zero_to_fp32.py") or b"global_step" in _read_latest(folder)
    except DamageError:
        return False


def _read_latest(folder: Folder) -> bytes:
    if (size := folder.size(_LATEST)) > _LONGEST_TAG:
        raise DamageError(f"has {size:,} bytes, which cannot be a folder's name")
    return folder.read(_LATEST, _LONGEST_TAG)


def _read_tag(folder: Folder) -> str:
    return check_name(_read_latest(folder).decode("utf-8-sig", errors="replace").strip())


def read(checkpoint: Checkpoint) -> None:
    """Read the states in this folder, or in the step's folder that `latest` names."""
    folder = checkpoint.folder
    checkpoint.format_name = "DeepSpeed ZeRO"
    if not has_states(folder):
        checkpoint.members.add(_LATEST)
        with checkpoint.reading(_LATEST):
            tag = _read_tag(folder)
            if not has_states(folder, tag):
                raise DamageError(f"names the folder {tag[:200]!r}, which is missing or holds no states", "missing")
            checkpoint.home = f"{tag}/"
        if not checkpoint.home:
            return
    names = [name for name in folder.names(checkpoint.home) if name.endswith("_states.pt")]
    checkpoint.members |= {checkpoint.home + name for name in names}
    slices: dict[int, list[re.Match[str]]] = defaultdict(list)
    for name in names:
        if match := STATES.fullmatch(name):
            slices[int(match["slice"])].append(match)
        else:
            with checkpoint.reading(checkpoint.home + name):
                open_saved(checkpoint, checkpoint.home + name)
            _note_unsupported(checkpoint, "the files of experts and pipeline layers are checked only by their CRCs")
    declared = 1
    for number, matches in slices.items():
        prefix = f"mp_rank_{number:02}/" if len(slices) > 1 else ""
        declared = max(declared, _read_slice(checkpoint, matches, prefix))
    for number in missing_numbers(slices, range(max(declared, max(slices, default=0) + 1))):
        file = f"{checkpoint.home}*mp_rank_{number:02}_*_states.pt"
        checkpoint.findings.append(DamageError("is missing: a whole model-parallel rank", "missing").found_in(file))
    if len(slices) > 1:
        _note_unsupported(
            checkpoint, "each model-parallel rank was audited by itself, since no file says how their slices join"
        )
    if any(record.crc is None for record in checkpoint.records):
        checkpoint.blind_spots.append("changed values (the writer turned CRCs off)")
    checkpoint.blind_spots.append(
        "a file from the same step of another run, or from any step if the optimizer counts none"
    )


def _note_unsupported(checkpoint: Checkpoint, reason: str) -> None:
    """Count a part of the checkpoint as not checked in full, once for each reason, and forbid a merge."""
    if reason not in checkpoint.notes:
        checkpoint.notes.append(reason)
        checkpoint.unsupported += 1
        checkpoint.unmergeable = reason


@dataclass
class _Slice:
    """The files of one model-parallel rank, by data-parallel rank. Before stage 3 the one model file has no rank."""

    home: str
    files: list[re.Match[str]]
    optimizer_prefix: str
    """What the names of most optimizer files start with: `bf16_` or nothing."""
    optimizers: dict[int, OptimizerStates] = field(default_factory=dict)
    models: dict[int | None, ModelStates] = field(default_factory=dict)

    def path(self, rank: int | None, kind: str) -> str:
        """The name that this save gives to a rank's "model" or "optim" file."""
        ending = f"mp_rank_{self.files[0]['slice']}_{kind}_states.pt"
        if rank is None:
            return self.home + ending
        prefix = self.optimizer_prefix if kind == "optim" else ""
        return f"{self.home}{prefix}zero_pp_rank_{rank}_{ending}"

    def ranks_on_disk(self, kind: str) -> set[int]:
        return {int(file["rank"]) for file in self.files if file["rank"] and file["kind"] == kind}

    def stage(self) -> int:
        """The ZeRO stage, which without a readable optimizer file is inferred from the model files."""
        if self.optimizers:
            return self.optimizers[min(self.optimizers)].stage
        return 3 if self.models and None not in self.models else 2


def _read_slice(checkpoint: Checkpoint, files: list[re.Match[str]], prefix: str) -> int:
    """Read the files of one model-parallel rank, and return the number of such ranks that they declare."""
    states = _load_slice(checkpoint, files)
    model = states.models.get(None)
    if model is not None and model.groups is None and not any(file["kind"] == "optim" for file in files):
        with checkpoint.reading(model.saved.file):
            _add_module(checkpoint, model, prefix)
        return model.model_ranks
    stage = states.stage()
    if states.optimizers:
        checkpoint.format_name = f"DeepSpeed ZeRO {stage}"
    leader = states.models.get(0 if stage == 3 else None)
    ranks = _count_ranks(leader, states.optimizers)
    _report_missing_files(checkpoint, states, stage, ranks)
    _drop_leftover_optimizers(checkpoint, states, stage, ranks)
    _drop_leftover_models(checkpoint, states, stage, ranks)
    if leader is None:
        return 1
    with checkpoint.reading(leader.saved.file):
        tensors = _join_tensors(checkpoint, states, leader, stage, ranks)
        checkpoint.tensors += [replace(tensor, name=prefix + name) for name, tensor in tensors.items()]
    return leader.model_ranks


def _load_slice(checkpoint: Checkpoint, files: list[re.Match[str]]) -> _Slice:
    prefixes = Counter(file["prefix"] for file in files if file["kind"] == "optim").most_common(1)
    states = _Slice(checkpoint.home, files, prefixes[0][0] if prefixes else "")
    for done, file in enumerate(files):
        checkpoint.folder.progress.update("reading the ranks' files", done, len(files))
        path, kind = checkpoint.home + file[0], file["kind"]
        rank = None if file["rank"] is None else int(file["rank"])
        with checkpoint.reading(path):
            if path != states.path(rank, kind) or (rank is None and kind == "optim"):
                raise DamageError("is from another save, and the converter would read it with the rest", "leftover")
            if rank is not None and kind == "optim":
                states.optimizers[rank] = read_optimizer_states(checkpoint, path)
            else:
                states.models[rank] = read_model_states(checkpoint, path)
    return states


def _report_missing_files(checkpoint: Checkpoint, states: _Slice, stage: int, ranks: int) -> None:
    """Each rank writes an optimizer file. Under stage 3 each writes a model file too, and before it only one does."""
    for kind in ("optim", "model") if stage == 3 else ("optim",):
        for rank in missing_numbers(states.ranks_on_disk(kind), range(ranks)):
            damage = DamageError(f"is missing: the save had {ranks} ranks", "missing")
            checkpoint.findings.append(damage.found_in(states.path(rank, kind)))
    model_file = states.path(None, "model")
    if stage < 3 and not any(states.home + file[0] == model_file for file in states.files):
        checkpoint.findings.append(DamageError("is missing", "missing").found_in(model_file))


def _drop_leftover_optimizers(checkpoint: Checkpoint, states: _Slice, stage: int, ranks: int) -> None:
    for rank, optimizer in list(states.optimizers.items()):
        if rank >= ranks or (max(optimizer.ranks), optimizer.stage) != (ranks, stage):
            del states.optimizers[rank]
            summary = (
                f"{optimizer.file} is rank {rank} of a stage {optimizer.stage} save from {max(optimizer.ranks)} ranks, "
                f"and the converter would read it with this stage {stage} save from {ranks}"
            )
            checkpoint.findings.append(finding("leftover", summary, file=optimizer.file))


def _drop_leftover_models(checkpoint: Checkpoint, states: _Slice, stage: int, ranks: int) -> None:
    """Under stage 3 the converter takes every model file, so a stray one fails. Before it, it takes only the first."""
    for rank in list(states.models):
        if stage == 3 and (rank is None or rank >= ranks):
            file = states.models.pop(rank).saved.file
            summary = f"{file} is from another save, and the converter reads it"
            checkpoint.findings.append(finding("leftover", summary, file=file))
        elif stage < 3 and rank is not None:
            file = states.models.pop(rank).saved.file
            summary = f"{file} is from another save, and the converter does not use it"
            checkpoint.warnings.append(finding("leftover", summary, file=file))


def _join_tensors(
    checkpoint: Checkpoint, states: _Slice, leader: ModelStates, stage: int, ranks: int
) -> dict[str, Tensor]:
    """Every tensor of a slice by name: trained, frozen, buffers, and those that share another's values."""
    if any(len(set(optimizer.ranks)) > 1 for optimizer in states.optimizers.values()):
        _note_unsupported(checkpoint, "groups that are cut among fewer ranks (experts) are checked only by their CRCs")
        return {}
    trained = _read_trained(checkpoint, leader, states.optimizers, ranks, list(states.models.values()))
    tensors = _read_untrained(checkpoint, leader, states.models, ranks if stage == 3 else 0) | trained
    return tensors | {name: tensors[source] for name, source in leader.shared.items() if source in tensors}


def _count_ranks(model: ModelStates | None, optimizers: dict[int, OptimizerStates]) -> int:
    """The number of data-parallel ranks.

    A later save overwrites the model file and the lowest ranks, so those speak for it.
    """
    counts = [max(optimizers[rank].ranks) for rank in sorted(optimizers)]
    declared = model.ranks if model else None
    if declared and (declared in counts or not counts):
        return declared
    return counts[0] if counts else 1


def _read_trained(
    checkpoint: Checkpoint,
    model: ModelStates,
    optimizers: dict[int, OptimizerStates],
    ranks: int,
    models: list[ModelStates],
) -> dict[str, Tensor]:
    """The trained parameters, each as a flat tensor whose shards lie in the ranks' fp32 partitions."""
    if model.groups is None:
        raise DamageError("has no param_shapes, so it is not from this ZeRO save")
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    for other in models:
        if [list(group.items()) for group in other.groups or ()] != [list(group.items()) for group in model.groups]:
            summary = f"{other.saved.file} lists other parameters than {model.saved.file}"
            checkpoint.findings.append(finding("disagreement", summary, file=other.saved.file))
    shards: dict[str, list[Shard]] = {name: [] for name in shapes}
    held, dtype = [], None
    for rank, optimizer in optimizers.items():
        with checkpoint.reading(optimizer.file):
            fragments = _partition_fragments(model, optimizer, rank, ranks)
            views = [optimizer.partitions[fragment.group] for fragment in fragments]
            dtype = dtype or next((view.dtype for view in views), None)
            if any(view.dtype != dtype for view in views):
                raise DamageError("holds partitions of another dtype than the other ranks", "disagreement")
            for fragment, view in zip(fragments, views, strict=True):
                shards[fragment.name].append(view.stretch(fragment.start, fragment.count, fragment.offset))
            held.append((optimizer, fragments))
    check_steps(checkpoint, [model, *(other for other in models if other is not model)], held)
    lacking = len(held) < ranks
    if lacking and ranks - len(held) <= _MOST_LOST_RANKS and held and held[0][0].stage < 3:
        _mark_lost(model, held[0][0], ranks, set(optimizers), shards)
    return {
        name: Tensor(name, dtype or BY_NAME["float32"], shape, tuple(shards[name]), prod(shape), has_holes=lacking)
        for name, shape in shapes.items()
    }


def _mark_lost(
    model: ModelStates, example: OptimizerStates, ranks: int, present: set[int], shards: dict[str, list[Shard]]
) -> None:
    """Add shards without values for the missing ranks, so that a finding can say what lay in their files."""
    for rank in missing_numbers(present, range(ranks)):
        file = re.sub(r"zero_pp_rank_[0-9]+(?=[^/]*$)", f"zero_pp_rank_{rank}", example.file)
        for number, shapes in enumerate(model.groups or ()):
            paddings = example.paddings[number] if number < len(example.paddings) else ()
            for fragment in flatten(shapes, paddings, ranks).fragments(number, rank):
                shards[fragment.name].append(Shard((fragment.offset,), (fragment.count,), file))


def _partition_fragments(model: ModelStates, optimizer: OptimizerStates, rank: int, ranks: int) -> list[Fragment]:
    """The parameters' fragments in one rank's partitions, checked against those partitions' lengths."""
    groups, lengths = model.groups or (), [partition.count for partition in optimizer.partitions]
    if optimizer.stage == 3:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        needed = sum(share_of(prod(shape), ranks) for shape in shapes.values())
        if needed != sum(lengths):
            damage = f"has {sum(lengths):,} elements, but the parameters in {model.saved.file} take {needed:,} a rank"
            raise DamageError(damage, "gap" if needed > sum(lengths) else "extra-bytes")
        return list(stage_three(shapes, lengths, rank, ranks))
    if len(groups) != len(lengths):
        raise DamageError(f"has {len(lengths)} parameter groups, but {model.saved.file} has {len(groups)}")
    fragments = []
    for number, (shapes, length) in enumerate(zip(groups, lengths, strict=True)):
        flat = flatten(shapes, optimizer.paddings[number] if number < len(optimizer.paddings) else (), ranks)
        own = list(flat.fragments(number, rank))
        needed = own[-1].start + own[-1].count if own else 0
        if not needed <= length <= flat.share:
            damage = (
                f"has {length:,} elements in group {number}, but the parameters in {model.saved.file} take {needed:,}"
            )
            raise DamageError(damage, "gap" if length < needed else "extra-bytes")
        if optimizer.fragments is not None and number < len(optimizer.fragments):
            _check_declared(optimizer.fragments[number], own, model.saved.file)
        fragments += own
    return fragments


def _check_declared(declared: dict[str, tuple[int, int]], fragments: list[Fragment], model_file: str) -> None:
    """Check the fragments that a rank declares against those that follow from the model file."""
    derived = {fragment.name: (fragment.start, fragment.count) for fragment in fragments}
    # A parameter without a name of its own is declared under none, so the absence of a declaration proves nothing.
    for name, (start, count) in declared.items():
        if count and derived.get(name) != (start, count):
            raise DamageError(
                f"puts {count:,} elements of {name} at {start:,}, which does not follow from {model_file}"
            )


def _read_untrained(
    checkpoint: Checkpoint, model: ModelStates, models: dict[int | None, ModelStates], cut_among: int
) -> dict[str, Tensor]:
    """The buffers, which may differ by rank and are taken from the first, and the frozen parameters.

    `cut_among` is the number of ranks that share each frozen parameter, or 0 if each is whole.
    """
    tensors = {}
    for name in model.buffers:
        if name in model.module:
            tensor = model.saved.plain_view(model.module[name]).whole(name)
            tensors[name] = replace(tensor, widen=tensor.dtype.name in WIDENS)
    for name, shape in model.frozen.items():
        view = model.saved.plain_view(model.frozen_parts.get(name))
        if not cut_among:
            if view.shape != shape:
                raise DamageError(f"holds {list(view.shape)} of the frozen {name}, which it declares as {list(shape)}")
            tensors[name] = view.whole(name)
            continue
        shards, total = [], prod(shape)
        share = share_of(total, cut_among)
        for rank, states in models.items():
            with checkpoint.reading(states.saved.file, tensor=name):
                part, offset = states.saved.plain_view(states.frozen_parts.get(name)), (rank or 0) * share
                if (part.count, part.dtype) != (share, view.dtype):
                    raise DamageError(
                        f"holds {part.count:,} x {part.dtype.name} of it, not {share:,} x {view.dtype.name}"
                    )
                if offset < total:
                    shards.append(part.stretch(0, min(share, total - offset), offset))
        tensors[name] = Tensor(name, view.dtype, shape, tuple(shards), total, has_holes=len(models) < cut_among)
    return tensors


def _add_module(checkpoint: Checkpoint, model: ModelStates, prefix: str) -> None:
    """Add the tensors of a model that was saved whole, without ZeRO."""
    checkpoint.format_name = "DeepSpeed without ZeRO"
    for name, value in model.module.items():
        if isinstance(value, PickledCall) and value.name.startswith("_rebuild"):
            checkpoint.tensors.append(model.saved.plain_view(value).whole(prefix + name))


FORMAT = Format(
    looks_for="latest or *_optim_states.pt (DeepSpeed ZeRO)",
    recognise=recognise,
    read=read,
    is_part=lambda name: name.endswith("_states.pt"),
    # People delete the bulky ZeRO states from a Trainer's folder, and leave `latest` behind.
    is_remnant=lambda folder: not has_steps(folder),
    may_hold_export=True,
    may_be_nested=True,
    may_be_sealed_above=True,
)
