"""`rankproof audit`, `rankproof merge` and `rankproof seal`."""

from typing import Annotated

import typer

from rankproof.cli.inputs import local_path, protect_checkpoint
from rankproof.cli.output import JsonOption, Output
from rankproof.cli.streams import Destination
from rankproof.errors import UsageError
from rankproof.model.report import Report

CheckpointArgument = Annotated[str, typer.Argument(metavar="PATH", help="The checkpoint's folder, file or URL.")]


def audit(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="A checkpoint's folder, file or URL, or a run's folder.")
    ],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too, such as NaN.")] = False,
    latest_good: Annotated[
        bool, typer.Option("--latest-good", help="Print only the path of the newest step to resume from.")
    ] = False,
    json: JsonOption = None,
) -> None:
    """Check that a checkpoint is whole: each tensor's shards, and every file that loading or resuming needs.

    Reads PyTorch DCP, Megatron, Hugging Face, DeepSpeed ZeRO, Orbax, torch.save, Lightning and GGUF.

    \b
    Examples:
      rankproof audit run/checkpoint-500
      rankproof audit run
      step=$(rankproof audit run --latest-good) && python train.py --resume_from "$step"
    """
    output = Output("audit", json=json, answer=_latest_good if latest_good else None)
    for path in paths:
        protect_checkpoint(output, path)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.audit(*paths, strict=strict, latest_good=latest_good, progress=output)

    output.run(work)


def _latest_good(report: Report) -> str | None:
    return getattr(report, "latest_good", None)


def merge(
    path: CheckpointArgument,
    out: Annotated[str, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
    json: JsonOption = None,
) -> None:
    """Write a checkpoint's full tensors to one file, if it passes the audit."""
    if Destination.of("OUT", out).descriptor is not None:
        raise UsageError(f"cannot write {out}: merge writes a file in any order, so it takes no stream")
    output = Output("merge", json=json)
    output.protect([local_path(out)] if out else [], "the merged file")
    protect_checkpoint(output, path)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.merge(path, out, progress=output)

    output.run(work)


def seal(
    path: CheckpointArgument,
    replace: Annotated[bool, typer.Option("--replace", help="Disregard an earlier seal, and replace it.")] = False,
    json: JsonOption = None,
) -> None:
    """Audit a checkpoint, and record its digests so that a later audit finds any change."""
    output = Output("seal", json=json)
    protect_checkpoint(output, path)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.seal(path, replace=replace, progress=output)

    output.run(work)
