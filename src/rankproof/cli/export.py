"""`rankproof export`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.checkpoints import CheckpointArgument
from rankproof.cli.inputs import local_path, protect_checkpoint
from rankproof.cli.output import JsonOption, Output
from rankproof.errors import UsageError
from rankproof.model.report import Report
from rankproof.units import parse_size


def export(
    path: CheckpointArgument,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The folder to write: a new or an empty one.")],
    select: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="Take only the names that start so, and cut it off.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Leave out the names that start so. May be repeated.")
    ] = None,
    config: Annotated[
        str | None,
        typer.Option("--config", metavar="FOLDER", help="Where the config and tokenizer are, if not in PATH."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Cast floats to bfloat16, float16 or float32.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The most that one file holds.")] = "5GB",
    json: JsonOption = None,
) -> None:
    """Write a checkpoint's model as a folder that from_pretrained loads, if it passes the audit."""
    size = parse_size(max_shard_size, "--max-shard-size")
    output = Output("export", json=json)
    for destination in output.destinations:
        if Path(os.path.realpath(destination.path)).is_relative_to(os.path.realpath(local_path(folder))):
            raise UsageError(f"{destination} would lie in {folder}, which is written whole: choose a place outside it")
    # A single file of weights has its config beside it, and so has a config its tokenizer.
    for given in filter(None, (path, config)):
        protect_checkpoint(output, local_path(given).parent if os.path.isfile(local_path(given)) else given)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.export(
            path,
            folder,
            select=select,
            exclude=exclude or (),
            config=config,
            dtype=dtype,
            max_shard_size=size,
            progress=output,
        )

    output.run(work)
