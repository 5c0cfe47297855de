"""Whether all of a ZeRO checkpoint's files come from one step."""

import re

from rankproof.checkpoints.description import Checkpoint
from rankproof.checkpoints.formats.zero_files import ModelStates, OptimizerStates, sample
from rankproof.checkpoints.formats.zero_layout import Fragment
from rankproof.checkpoints.results import finding, stale_files, uneven_steps

_FRAGMENTS, _ELEMENTS = 16, 64
"""About how many of a rank's fragments are sampled, and how many elements of each."""
_FEWEST_COMPARED = 8
_CLEAR_SHARE = 1 / 8
"""Weights from another step differ nearly everywhere. Up to this share of differing samples decides nothing."""
_ROUNDING = {"float32": (0.0, 0.0), "bfloat16": (2**-7, 2**-126), "float16": (2**-10, 2**-24)}
"""The relative and absolute error with which a model file's dtype holds an fp32 weight."""


def check_steps(
    checkpoint: Checkpoint, models: list[ModelStates], held: list[tuple[OptimizerStates, list[Fragment]]]
) -> None:
    """Report files from another step, by their counters and then by a sample of their weights.

    The first of `models` speaks for the save. `held` has each rank's optimizer file with its fragments.
    """
    tag = re.fullmatch(r"global_step([0-9]{1,18})", checkpoint.folder.store.at(checkpoint.home).resolve().name)
    tagged = int(tag[1]) if tag else None
    optimizers = [optimizer for optimizer, _ in held]
    steps = {optimizer.file: max(optimizer.steps) for optimizer in optimizers if optimizer.steps}
    for optimizer in [optimizer for optimizer in optimizers if len(set(optimizer.steps)) > 1][:1]:
        checkpoint.warnings.append(uneven_steps(optimizer.file, optimizer.steps))
    model_steps = {states.saved.file: states.steps for states in models if states.steps is not None}
    stale = [
        *stale_files(steps, "optimizer step", models[0].updates),
        *stale_files(model_steps, "training step", tagged),
    ]
    if stale:
        checkpoint.findings += stale
        return
    model, step = models[0], max(steps.values(), default=None)
    # The counts alone prove nothing: a run that was resumed without its optimizer starts one of them again.
    counts_differ = step is not None and model.updates is not None and step != model.updates
    agree = {optimizer.file: _agrees(checkpoint, model, optimizer, fragments) for optimizer, fragments in held}
    apart, file = [file for file, agrees in agree.items() if agrees is False], model.saved.file
    tag_differs = None not in (tagged, model.steps) and tagged != model.steps
    if apart and any(agree.values()):
        for other in apart:
            summary = f"{other} holds other weights than {file}, with which the other ranks agree"
            checkpoint.findings.append(finding("stale", summary, file=other))
    elif apart or (counts_differ and not any(agree.values())):
        what = (
            "holds other weights than the optimizer files" if apart else "counts other steps than the optimizer files"
        )
        details = [f"it has made {model.updates} updates, and they {step:g}"] if counts_differ else []
        found = finding("stale", f"{file} {what}: the two may be from different saves", *details, file=file)
        certain = (counts_differ or tag_differs) if apart else (tag_differs and step == tagged)
        (checkpoint.findings if certain else checkpoint.warnings).append(found)


def _agrees(
    checkpoint: Checkpoint, model: ModelStates, optimizer: OptimizerStates, fragments: list[Fragment]
) -> bool | None:
    """Whether a rank's fp32 weights match the model file's, or None if a sample of them cannot tell.

    Only before stage 3 does the model file have a rounded copy of every weight.
    """
    if optimizer.stage == 3:
        return None
    compared = differing = 0
    for fragment in fragments[:: max(1, len(fragments) // _FRAGMENTS)]:
        view = model.saved.view(model.module[fragment.name]) if fragment.name in model.module else None
        if view is None or view.dtype.name not in _ROUNDING:
            continue
        count, (relative, least) = min(fragment.count, _ELEMENTS), _ROUNDING[view.dtype.name]
        masters = sample(checkpoint, optimizer.partitions[fragment.group], fragment.start, count)
        for master, copy in zip(masters, sample(checkpoint, view, fragment.offset, count), strict=False):
            compared += 1
            if abs(master - copy) > relative * abs(master) + least:
                differing += 1
    if compared < _FEWEST_COMPARED or 0 < differing <= compared * _CLEAR_SHARE:
        return None
    return not differing
