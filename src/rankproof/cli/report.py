"""`rankproof report`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.output import Output
from rankproof.files import is_same_file


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="FILE_OR_DIR...", help="Files that --json wrote, or folders of them.", readable=False),
    ],
    html: Annotated[str | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    junit: Annotated[str | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML.")] = None,
    prometheus: Annotated[
        str | None, typer.Option("--prometheus", metavar="FILE", help="Write metrics for node_exporter's textfiles.")
    ] = None,
    json: Annotated[str | None, typer.Option("--json", metavar="FILE", help="Write the merged report.")] = None,
) -> None:
    """Print and merge stored reports, and exit with their verdict."""
    from rankproof.report.merging import merge_runs
    from rankproof.report.reading import find_files, is_merge, read_reports

    output = Output("report", json=json, html=html, junit=junit, prometheus=prometheus)
    merge = output.json_file
    files = find_files(paths, output=merge)
    inputs = files
    carried_over = []
    if merge is not None and any(is_same_file(file, merge) for file in files) and is_merge(merge):
        # An earlier merge may be added to in place, since the new one holds all of its runs. Its note that it was
        # interrupted is no run.
        inputs = [file for file in files if not is_same_file(file, merge)]
        earlier = read_reports(merge)
        carried_over = [run for run in earlier if run.report.command != "report" or not inputs]
        output.carry_over(carried_over)
    output.protect(inputs, "one of the reports to read")
    output.run(lambda: merge_runs([*carried_over, *(stored for file in inputs for stored in read_reports(file))]))
