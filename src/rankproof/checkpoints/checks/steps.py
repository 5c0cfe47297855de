"""Finds a file from another step by the optimizer's step counters, which DCP spreads over the ranks' files.

Counters may differ by right: a parameter that was frozen for a while, or an expert that got no tokens, lags behind.
They point at a stale file only if they differ between files, never within one, and that cannot be chance. Counters
that differ within one rank only warn.
"""

import re
import struct
from collections import Counter, defaultdict
from math import isfinite, prod

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.description import Checkpoint, Tensor
from rankproof.checkpoints.naming import TRAINER_STATE
from rankproof.checkpoints.results import finding, stale_files, uneven_steps
from rankproof.checkpoints.stream.scan import Scan
from rankproof.text import some

_COUNTER = re.compile(r"((?:.*?[./])??state\.)(.+)\.step")
_LAYOUTS = {"float32": "<f", "float64": "<d", "int64": "<q", "int32": "<i"}
_CHANCE = 1e-3
"""A split of the counters by file that is less likely than this to be chance is a finding, and not a warning."""


def check_steps(checkpoint: Checkpoint, scan: Scan, *, is_sealed: bool) -> None:
    """Collect each optimizer's step counters with the files that hold them, and judge each optimizer.

    A seal shows that the files are those that were saved, but not that the save was of one step.
    """
    optimizers: dict[str, dict[str, tuple[str, float]]] = defaultdict(dict)
    tensors = (*checkpoint.tensors, *checkpoint.beside)
    for tensor in tensors:
        name = _COUNTER.fullmatch(tensor.name) if tensor.name.endswith(".step") else None
        if name and (step := _read_counter(scan, tensor)) is not None:
            optimizers[name[1]][name[1] + name[2]] = (tensor.shards[0].file, step)
    _compare_rank_files(checkpoint, optimizers)
    _compare_with_trainer(checkpoint, [counter for counters in optimizers.values() for counter in counters.values()])
    for counters in optimizers.values():
        steps_of: dict[str, set[float]] = defaultdict(set)
        for file, step in counters.values():
            steps_of[_writer(file)].add(step)
        if uneven := [name for name, (file, _) in counters.items() if len(steps_of[_writer(file)]) > 1]:
            steps = [step for _, step in counters.values()]
            checkpoint.warnings.append(uneven_steps(counters[uneven[0]][0], steps, f"{uneven[0]}.step"))
        elif not is_sealed and len({step for _, step in counters.values()}) > 1:
            writers: dict[str, set[str]] = {name: set() for name in counters}
            for tensor in tensors:
                if (owner := tensor.name.rpartition(".")[0]) in writers:
                    writers[owner].update(_writer(shard.file) for shard in tensor.shards)
            _judge_counters(checkpoint, counters, writers)


def _compare_with_trainer(checkpoint: Checkpoint, counters: list[tuple[str, float]]) -> None:
    """Warn if the optimizer has made other steps than a Trainer's own state says."""
    if not counters or TRAINER_STATE not in checkpoint.companions:
        return
    declared = values.peek_object(checkpoint.folder, TRAINER_STATE).get("global_step")
    file, step = max(counters, key=lambda counter: counter[1])
    # A loss scaler skips the steps that overflow.
    if type(declared) is int and step != declared and (step > declared or not checkpoint.folder.has("scaler.pt")):
        summary = f"{file} is from optimizer step {step:g}, but {TRAINER_STATE} from step {declared}"
        advice = "unless the run was once resumed without its optimizer, prefer an earlier checkpoint"
        checkpoint.warnings.append(finding("stale", summary, file=file, advice=advice))


def _compare_rank_files(checkpoint: Checkpoint, optimizers: dict[str, dict[str, tuple[str, float]]]) -> None:
    """Where each rank saved an optimizer into a file of its own, report the files from another step."""
    steps: dict[str, float] = {}
    for counters in optimizers.values():
        for file, step in counters.values():
            steps[file] = max(step, steps.get(file, step))
    for files in checkpoint.rank_sets:
        checkpoint.findings += stale_files({file: steps[file] for file in files if file in steps}, "optimizer step")


def _writer(file: str) -> str:
    """The part of a file's name that stands for its rank."""
    match = re.match(r"__[0-9]+_|shard-[0-9]+", file)
    return match[0] if match else ""


def _read_counter(scan: Scan, tensor: Tensor) -> float | None:
    """The value of a tensor that is one sound, finite number, and otherwise None."""
    record = tensor.shards[0].record if len(tensor.shards) == 1 and not tensor.replicas else None
    if (
        not record
        or not scan.is_sound(record)
        or record.length != tensor.dtype.size
        or tensor.dtype.name not in _LAYOUTS
    ):
        return None
    (step,) = struct.unpack(_LAYOUTS[tensor.dtype.name], scan.scalars[record])
    return float(step) if isfinite(step) else None


def _judge_counters(
    checkpoint: Checkpoint, counters: dict[str, tuple[str, float]], writers: dict[str, set[str]]
) -> None:
    """Report the files whose counters differ from those of most ranks.

    `counters` gives each parameter's file and step, and `writers` the ranks that hold a part of its state.
    """
    by_rank: dict[str, list[float]] = defaultdict(list)
    for file, step in counters.values():
        by_rank[_writer(file)].append(step)
    votes = Counter(step for _, step in counters.values())
    step_of = {rank: steps[0] for rank, steps in by_rank.items()}
    # The stages of a pipeline share no parameter, and may well have made different numbers of steps.
    if not any(len({step_of[rank] for rank in writers[name] if rank in step_of}) > 1 for name in counters):
        return
    shares = [count / len(counters) for count in votes.values()]
    chance = prod(sum(share ** len(steps) for share in shares) for steps in by_rank.values())
    modules: dict[str, set[float]] = defaultdict(set)
    for name, (_, step) in counters.items():
        if name.endswith((".weight", ".bias")):
            modules[name.rpartition(".")[0]].add(step)
    # A module's weight and bias are frozen together, so their counters hardly differ by right.
    split_modules = [name for name, steps in modules.items() if len(steps) > 1]
    ranks_with_several = [rank for rank, steps in by_rank.items() if len(steps) > 1]
    certain = chance < _CHANCE or (len(split_modules) > 1 and len(ranks_with_several) > 1)
    ranks = Counter(step_of.values())
    usual = max(ranks, key=lambda step: (ranks[step], step))
    odd: dict[str, list[str]] = defaultdict(list)
    for name, (file, step) in counters.items():
        if step != usual:
            odd[file].append(f"{name}.step")
    for file, names in odd.items():
        summary = f"{file} is from optimizer step {step_of[_writer(file)]:g}, but other ranks' files are from {usual:g}"
        doubt = [] if certain else ["this is harmless if these parameters were frozen or unused for some steps"]
        found = finding("stale", summary, f"its counters: {some(names)}", *doubt, file=file, tensor=names[0])
        (checkpoint.findings if certain else checkpoint.warnings).append(found)
