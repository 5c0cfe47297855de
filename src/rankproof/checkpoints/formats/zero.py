"""DeepSpeed ZeRO: the fp32 weights, cut from each rank's flat partitions as `zero_to_fp32.py` cuts them."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from math import prod

from rankproof.checkpoints.containers.pickles import Call
from rankproof.checkpoints.containers.torch_files import View, open_saved
from rankproof.checkpoints.description import Checkpoint, Shard, Tensor
from rankproof.checkpoints.dtypes import BY_NAME, WIDENS
from rankproof.checkpoints.folder import Folder, check_name
from rankproof.checkpoints.formats.numbering import absent
from rankproof.checkpoints.formats.zero_files import (
    STATES,
    ModelStates,
    OptimizerStates,
    read_model_states,
    read_optimizer_states,
)
from rankproof.checkpoints.formats.zero_layout import Fragment, flatten, share_of, stage_three
from rankproof.checkpoints.formats.zero_steps import check_steps
from rankproof.checkpoints.results import Damage, finding

LOOKS_FOR = "latest or *_optim_states.pt (DeepSpeed ZeRO)"
_LATEST = "latest"
_LONGEST_TAG = 4096


def has_states(folder: Folder, under: str = "") -> bool:
    return any(STATES.fullmatch(name) for name in folder.names(under))


def has_steps(folder: Folder) -> bool:
    return has_states(folder) or any(has_states(folder, name) for name in folder.names() if folder.is_folder(name))


def recognise(folder: Folder) -> bool:
    if not folder.has(_LATEST) or folder.is_folder(_LATEST):
        return has_states(folder)
    try:
        return has_steps(folder) or folder.has("zero_to_fp32.py") or b"global_step" in _read_latest(folder)
    except Damage:
        return False


def _read_latest(folder: Folder) -> bytes:
    if (size := folder.size(_LATEST)) > _LONGEST_TAG:
        raise Damage(f"has {size:,} bytes, which cannot be a folder's name")
    return folder.read(_LATEST, _LONGEST_TAG)


def _read_tag(folder: Folder) -> str:
    return check_name(_read_latest(folder).decode("utf-8-sig", errors="replace").strip())


def read(checkpoint: Checkpoint) -> None:
    folder = checkpoint.folder
    checkpoint.format = "DeepSpeed ZeRO"
    if not has_states(folder):
        checkpoint.members.add(_LATEST)
        with checkpoint.reading(_LATEST):
            tag = _read_tag(folder)
            if not has_states(folder, tag):
                raise Damage(f"names the folder {tag[:200]!r}, which is missing or holds no states", "missing")
            checkpoint.home = f"{tag}/"
        if not checkpoint.home:
            return
    names = [name for name in folder.names(checkpoint.home) if name.endswith("_states.pt")]
    checkpoint.members |= {checkpoint.home + name for name in names}
    slices: dict[int, list[re.Match[str]]] = defaultdict(list)
    for name in names:
        if match := STATES.fullmatch(name):
            slices[int(match[3])].append(match)
        else:
            with checkpoint.reading(checkpoint.home + name):
                open_saved(checkpoint, checkpoint.home + name)
            _leave(checkpoint, "the files of experts and pipeline layers are checked only by their CRCs")
    declared = 1
    for number, matches in slices.items():
        prefix = f"mp_rank_{number:02}/" if len(slices) > 1 else ""
        declared = max(declared, _read_slice(checkpoint, matches, prefix))
    for number in absent(slices, range(max(declared, max(slices, default=0) + 1))):
        file = f"{checkpoint.home}*mp_rank_{number:02}_*_states.pt"
        checkpoint.findings.append(Damage("is missing: a whole model-parallel rank", "missing").found_in(file))
    if len(slices) > 1:
        _leave(checkpoint, "each model-parallel rank was audited by itself, since no file says how their slices join")
    if any(record.crc is None for record in checkpoint.records):
        checkpoint.blind_spots.append("changed values (the writer turned CRCs off)")
    checkpoint.blind_spots.append(
        "a file from the same step of another run, or from any step if the optimizer counts none"
    )


def _leave(checkpoint: Checkpoint, reason: str) -> None:
    if reason not in checkpoint.notes:
        checkpoint.notes.append(reason)
        checkpoint.unsupported += 1
        checkpoint.unmergeable = reason


def _read_slice(checkpoint: Checkpoint, matches: list[re.Match[str]], prefix: str) -> int:
    """The files of one model-parallel rank. Returns the number of such ranks that they declare."""
    home, ending = checkpoint.home, f"mp_rank_{matches[0][3]}"
    style = Counter(match[1] for match in matches if match[4] == "optim").most_common(1)
    flavour = style[0][0] if style else ""

    def path(rank: int | None, kind: str) -> str:
        start = "" if rank is None else f"{flavour if kind == 'optim' else ''}zero_pp_rank_{rank}_"
        return f"{home}{start}{ending}_{kind}_states.pt"

    optimizers: dict[int, OptimizerStates] = {}
    models: dict[int | None, ModelStates] = {}
    for done, match in enumerate(matches):
        checkpoint.folder.progress.update("reading the ranks' files", done, len(matches))
        rank = None if match[2] is None else int(match[2])
        with checkpoint.reading(home + match[0]):
            if home + match[0] != path(rank, match[4]) or (rank is None and match[4] == "optim"):
                raise Damage("is from another save, and the converter would read it with the rest", "leftover")
            if rank is not None and match[4] == "optim":
                optimizers[rank] = read_optimizer_states(checkpoint, home + match[0])
            else:
                models[rank] = read_model_states(checkpoint, home + match[0])
    if not optimizers and not style and None in models and models[None].groups is None:
        with checkpoint.reading(models[None].saved.file):
            _add_module(checkpoint, models[None], prefix)
        return models[None].model_ranks
    first = optimizers[min(optimizers)] if optimizers else None
    stage = first.stage if first else 2 if None in models or not models else 3
    leader = models.get(0 if stage == 3 else None)
    ranks = _count_ranks(leader, optimizers)
    checkpoint.format = f"DeepSpeed ZeRO {stage}" if first else checkpoint.format
    present = {home + match[0] for match in matches}
    for kind in ("optim", "model") if stage == 3 else ("optim",):
        for rank in absent({int(match[2]) for match in matches if match[2] and match[4] == kind}, range(ranks)):
            damage = Damage(f"is missing: the save had {ranks} ranks", "missing")
            checkpoint.findings.append(damage.found_in(path(rank, kind)))
    if stage < 3 and path(None, "model") not in present:
        checkpoint.findings.append(Damage("is missing", "missing").found_in(path(None, "model")))
    for rank, optimizer in list(optimizers.items()):
        if rank >= ranks or (max(optimizer.ranks), optimizer.stage) != (ranks, stage):
            summary = (
                f"{optimizer.file} is rank {rank} of a stage {optimizer.stage} save from {max(optimizer.ranks)} ranks, "
                f"and the converter would read it with this stage {stage} save from {ranks}"
            )
            checkpoint.findings.append(finding("leftover", summary, file=optimizers.pop(rank).file))
    for rank in list(models):
        if (rank is None) == (stage == 3) or (rank or 0) >= ranks:
            file = models.pop(rank).saved.file
            mixed = stage == 3  # The converter takes every model file then, and otherwise only the first.
            summary = f"{file} is from another save, and the converter {'reads' if mixed else 'does not use'} it"
            (checkpoint.findings if mixed else checkpoint.warnings).append(finding("leftover", summary, file=file))
    if leader is None:
        return 1
    with checkpoint.reading(leader.saved.file):
        if any(len(set(optimizer.ranks)) > 1 for optimizer in optimizers.values()):
            _leave(checkpoint, "groups that are cut among fewer ranks (experts) are checked only by their CRCs")
        else:
            tensors = _read_trained(checkpoint, leader, optimizers, ranks, list(models.values()))
            tensors = _read_untrained(checkpoint, leader, models, ranks if stage == 3 else 0) | tensors
            tensors |= {name: tensors[source] for name, source in leader.shared.items() if source in tensors}
            checkpoint.tensors += [replace(tensor, name=prefix + name) for name, tensor in tensors.items()]
    return leader.model_ranks


def _count_ranks(model: ModelStates | None, optimizers: dict[int, OptimizerStates]) -> int:
    """A later save overwrites the model file and the lowest ranks, so those speak for it."""
    counts = [max(optimizers[rank].ranks) for rank in sorted(optimizers)]
    declared = model.ranks if model else None
    return declared if declared and (declared in counts or not counts) else counts[0] if counts else 1


def _read_trained(
    checkpoint: Checkpoint,
    model: ModelStates,
    optimizers: dict[int, OptimizerStates],
    ranks: int,
    models: list[ModelStates],
) -> dict[str, Tensor]:
    if model.groups is None:
        raise Damage("has no param_shapes, so it is not from this ZeRO save")
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    for other in models:
        if [list(group.items()) for group in other.groups or ()] != [list(group.items()) for group in model.groups]:
            summary = f"{other.saved.file} lists other parameters than {model.saved.file}"
            checkpoint.findings.append(finding("disagreement", summary, file=other.saved.file))
    shards: dict[str, list[Shard]] = {name: [] for name in shapes}
    held, dtype = [], None
    for rank, optimizer in optimizers.items():
        with checkpoint.reading(optimizer.file):
            fragments = _cut(model, optimizer, rank, ranks)
            views = [optimizer.partitions[fragment.group] for fragment in fragments]
            dtype = dtype or next((view.dtype for view in views), None)
            if any(view.dtype != dtype for view in views):
                raise Damage("holds partitions of another dtype than the other ranks", "disagreement")
            for fragment, view in zip(fragments, views, strict=True):
                shards[fragment.name].append(view.stretch(fragment.start, fragment.count, fragment.offset))
            held.append((optimizer, fragments))
    check_steps(checkpoint, [model, *(other for other in models if other is not model)], held)
    lacking = len(held) < ranks
    if lacking and ranks - len(held) <= 64 and held and held[0][0].stage < 3:
        _mark_lost(model, held[0][0], ranks, set(optimizers), shards)
    return {
        name: Tensor(name, dtype or BY_NAME["float32"], shape, tuple(shards[name]), prod(shape), has_holes=lacking)
        for name, shape in shapes.items()
    }


def _mark_lost(
    model: ModelStates, example: OptimizerStates, ranks: int, present: set[int], shards: dict[str, list[Shard]]
) -> None:
    """Shards without values, so that the finding about a rank's file can say what lay in it."""
    for rank in absent(present, range(ranks)):
        file = re.sub(r"zero_pp_rank_[0-9]+(?=[^/]*$)", f"zero_pp_rank_{rank}", example.file)
        for number, shapes in enumerate(model.groups or ()):
            paddings = example.paddings[number] if number < len(example.paddings) else ()
            for fragment in flatten(shapes, paddings, ranks).fragments(number, rank):
                shards[fragment.name].append(Shard((fragment.offset,), (fragment.count,), file))


def _cut(model: ModelStates, optimizer: OptimizerStates, rank: int, ranks: int) -> list[Fragment]:
    groups, lengths = model.groups or (), [partition.count for partition in optimizer.partitions]
    if optimizer.stage == 3:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        needed = sum(share_of(prod(shape), ranks) for shape in shapes.values())
        if needed != sum(lengths):
            damage = f"has {sum(lengths):,} elements, but the parameters in {model.saved.file} take {needed:,} a rank"
            raise Damage(damage, "gap" if needed > sum(lengths) else "extra-bytes")
        return list(stage_three(shapes, lengths, rank, ranks))
    if len(groups) != len(lengths):
        raise Damage(f"has {len(lengths)} parameter groups, but {model.saved.file} has {len(groups)}")
    fragments = []
    for number, (shapes, length) in enumerate(zip(groups, lengths, strict=True)):
        flat = flatten(shapes, optimizer.paddings[number] if number < len(optimizer.paddings) else (), ranks)
        own = list(flat.fragments(number, rank))
        needed = own[-1].start + own[-1].count if own else 0
        if not needed <= length <= flat.share:
            damage = (
                f"has {length:,} elements in group {number}, but the parameters in {model.saved.file} take {needed:,}"
            )
            raise Damage(damage, "gap" if length < needed else "extra-bytes")
        if optimizer.fragments is not None and number < len(optimizer.fragments):
            _check_declared(optimizer.fragments[number], own, model.saved.file)
        fragments += own
    return fragments


def _check_declared(declared: dict[str, tuple[int, int]], fragments: list[Fragment], model_file: str) -> None:
    derived = {fragment.name: (fragment.start, fragment.count) for fragment in fragments}
    # A parameter without a name of its own is declared under none, so the absence of a declaration proves nothing.
    for name, (start, count) in declared.items():
        if count and derived.get(name) != (start, count):
            raise Damage(f"puts {count:,} elements of {name} at {start:,}, which does not follow from {model_file}")


def _read_untrained(
    checkpoint: Checkpoint, model: ModelStates, models: dict[int | None, ModelStates], cut_among: int
) -> dict[str, Tensor]:
    """Buffers, which may differ by rank and are taken from the first, and frozen parameters."""
    tensors = {}
    for name in model.buffers:
        if name in model.module:
            tensor = _whole(name, model.saved.plain_view(model.module[name]))
            tensors[name] = replace(tensor, widen=tensor.dtype.name in WIDENS)
    for name, shape in model.frozen.items():
        view = model.saved.plain_view(model.frozen_parts.get(name))
        if not cut_among:
            if view.shape != shape:
                raise Damage(f"holds {list(view.shape)} of the frozen {name}, which it declares as {list(shape)}")
            tensors[name] = _whole(name, view)
            continue
        shards, total = [], prod(shape)
        share = share_of(total, cut_among)
        for rank, states in models.items():
            with checkpoint.reading(states.saved.file, tensor=name):
                part, offset = states.saved.plain_view(states.frozen_parts.get(name)), (rank or 0) * share
                if (part.count, part.dtype) != (share, view.dtype):
                    raise Damage(f"holds {part.count:,} x {part.dtype.name} of it, not {share:,} x {view.dtype.name}")
                if offset < total:
                    shards.append(part.stretch(0, min(share, total - offset), offset))
        tensors[name] = Tensor(name, view.dtype, shape, tuple(shards), total, has_holes=len(models) < cut_among)
    return tensors


def _add_module(checkpoint: Checkpoint, model: ModelStates, prefix: str) -> None:
    checkpoint.format = "DeepSpeed without ZeRO"
    for name, value in model.module.items():
        if isinstance(value, Call) and value.name.startswith("_rebuild"):
            checkpoint.tensors.append(_whole(prefix + name, model.saved.plain_view(value)))


def _whole(name: str, view: View) -> Tensor:
    return Tensor(name, view.dtype, view.shape, (view.at((0,) * len(view.shape)),))
