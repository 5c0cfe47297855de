"""`rankproof contract`."""

from typing import Annotated

import typer

from rankproof.cli.inputs import files_of_function, protect_source_files
from rankproof.cli.output import JsonOption, Output
from rankproof.errors import UsageError
from rankproof.model.report import Report
from rankproof.units import parse_duration


def contract(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="reduce-slots, assemble-shards or replica-mean. Without it, they are listed."
        ),
    ] = None,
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
    if function is None and (strict or seed is not None or timeout is not None):
        raise UsageError("--strict, --seed and --timeout are for checking a function: add MODULE:FUNCTION")
    if name is None:
        if json is not None:
            raise UsageError(
                "the list of contracts is no report, so --json has nothing to write: add a contract's NAME"
            )
        _list_contracts()
        return
    output = Output("contract", json=json)
    if function is not None:
        output.protect(files_of_function(function), "the function's module")
        protect_source_files(output)

    def work() -> Report:
        from rankproof.contracts import api

        if function is None:
            return api.case_record(name)
        if timeout is not None:
            parse_duration(timeout, "--timeout")  # Here, so that the error names the flag.
        limit = api.DEFAULT_TIMEOUT if timeout is None else timeout
        return api.check_contract(name, function, strict=strict, seed=seed or 0, timeout=limit, progress=output)

    output.run(work)


def _list_contracts() -> None:
    from rankproof.contracts.catalog import CONTRACTS

    width = max(map(len, CONTRACTS))
    for name, listed in CONTRACTS.items():
        print(f"{name:<{width}}  f({listed.parameters}): {listed.rule}")
    print("\nrankproof contract NAME MODULE:FUNCTION checks a function; rankproof contract NAME prints a case record.")
