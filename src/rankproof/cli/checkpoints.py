"""`rankproof audit`, `rankproof merge` and `rankproof seal`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.inputs import protect_checkpoint
from rankproof.cli.output import JsonOption, Output
from rankproof.cli.streams import Destination
from rankproof.errors import UsageError
from rankproof.model.report import Report

CheckpointArgument = Annotated[Path, typer.Argument(metavar="PATH", help="The checkpoint's folder.")]


def audit(path: CheckpointArgument, json: JsonOption = None) -> None:
    """Check that a checkpoint's shards make up each tensor, whole and once.

    Reads PyTorch DCP, Megatron torch_dist, DCP safetensors, Hugging Face, DeepSpeed ZeRO and Orbax.
    """
    output = Output("audit", json=json)
    protect_checkpoint(output, path)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.audit(path, progress=output)

    output.run(work)


def merge(
    path: CheckpointArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
    json: JsonOption = None,
) -> None:
    """Write a checkpoint's full tensors to one file, if it passes the audit."""
    if Destination.of("OUT", str(out)).descriptor is not None:
        raise UsageError(f"cannot write {out}: merge writes a file in any order, so it takes no stream")
    output = Output("merge", json=json)
    output.protect([out], "the merged file")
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
