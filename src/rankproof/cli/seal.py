"""`rankproof seal`."""

from typing import Annotated

import typer

from rankproof.cli.audit import CheckpointArgument
from rankproof.cli.output import JsonOption, Output


def seal(
    path: CheckpointArgument,
    replace: Annotated[bool, typer.Option("--replace", help="Disregard an earlier seal, and replace it.")] = False,
    json: JsonOption = None,
) -> None:
    """Audit a checkpoint, and record its digests so that a later audit finds any change."""
    from rankproof.checkpoints import api

    with Output(json) as output:
        output.deliver(api.seal(path, replace=replace, progress=output))
