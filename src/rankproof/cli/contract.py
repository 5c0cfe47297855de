"""`rankproof contract`."""

from typing import Annotated

import typer

from rankproof.cli.output import JsonOption, Output
from rankproof.errors import UsageError


def contract(
    name: Annotated[str, typer.Argument(metavar="NAME", help="reduce-slots, assemble-shards or replica-mean.")],
    function: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODULE:FUNCTION]",
            help="From the current folder or the environment. Without it, the contract's case record is printed.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also demand no overflow, and the same bits in any order.")
    ] = False,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Chooses the generated cases (0 by default).")] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="How long one call may take (5 by default).")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Check a function against an aggregation contract."""
    from rankproof.contracts.api import DEFAULT_TIMEOUT, case_record, check_contract

    with Output(json) as output:
        if function is not None:
            limit = DEFAULT_TIMEOUT if timeout is None else timeout
            output.deliver(
                check_contract(name, function, strict=strict, seed=seed or 0, timeout=limit, progress=output)
            )
        if strict or seed is not None or timeout is not None:
            raise UsageError("--strict, --seed and --timeout are for checking a function: add MODULE:FUNCTION")
        output.deliver(case_record(name))
