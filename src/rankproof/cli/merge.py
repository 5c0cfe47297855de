"""`rankproof merge`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.audit import CheckpointArgument
from rankproof.cli.output import JsonOption, Output


def merge(
    path: CheckpointArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
    json: JsonOption = None,
) -> None:
    """Write a checkpoint's full tensors to one file, if it passes the audit."""
    from rankproof.checkpoints import api

    with Output(json) as output:
        output.deliver(api.merge(path, out, progress=output))
