"""`rankproof diff`."""

from typing import Annotated

import typer

from rankproof.cli.inputs import protect_checkpoint
from rankproof.cli.output import JsonOption, Output
from rankproof.model.report import Report


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint's folder, file or URL.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format and sharding.")],
    select: Annotated[
        str | None,
        typer.Option(metavar="PREFIX", help="On each side that has such names, take only those, and cut it off."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Leave out the names that start so. May be repeated.")
    ] = None,
    allow_cast: Annotated[bool, typer.Option("--allow-cast", help="Count a cast of the same values as equal.")] = False,
    earlier: Annotated[
        str | None, typer.Option(metavar="PATH", help="An earlier step, to show that a differing part is stale.")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Compare the tensors of two checkpoints, and explain how they differ."""
    output = Output("diff", json=json)
    for path in (a, b, earlier):
        if path is not None:
            protect_checkpoint(output, path)

    def work() -> Report:
        from rankproof.checkpoints import api

        return api.diff(
            a, b, select=select, exclude=exclude or (), allow_cast=allow_cast, earlier=earlier, progress=output
        )

    output.run(work)
