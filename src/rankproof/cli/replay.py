"""`rankproof replay`."""

from typing import Annotated

import typer

from rankproof.cli.output import JsonOption
from rankproof.cli.sweep import (
    BackendOption,
    CallOption,
    DeviceOption,
    FaultOption,
    ScriptsOption,
    StartTimeoutOption,
    TimeoutOption,
    open_output,
    protect_functions,
)


def replay(
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="The token that ends a finding.")],
    backend: BackendOption = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="RANKS", help="As many as the finding had, by default.")
    ] = None,
    timeout: TimeoutOption = None,
    start_timeout: StartTimeoutOption = None,
    device: DeviceOption = None,
    fault: FaultOption = None,
    call: CallOption = None,
    scripts: ScriptsOption = None,
    json: JsonOption = None,
) -> None:
    """Repeat a finding's calls: exit 1 while the fault is there, and 0 once it is gone."""
    output = open_output("replay", json, scripts)
    protect_functions(output, call or ())

    def work() -> int:
        from rankproof.collectives import api, tokens

        protect_functions(output, (f"{op}={target}" for op, target in tokens.decode(token).calls.items()))
        report = api.replay(
            token,
            backend=backend,
            ranks=ranks,
            timeout=timeout,
            start_timeout=start_timeout,
            device=device,
            fault=fault,
            call=call,
            progress=output,
        )
        return report.exit_status

    output.run(work)
