"""`rankproof report`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.errors import UsageError
from rankproof.files import check_writable, is_same_file, save
from rankproof.report.saving import save_json
from rankproof.report.terminal import print_report


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="FILE_OR_DIR...", help="Files that --json wrote, or folders of them.", readable=False),
    ],
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    junit: Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML.")] = None,
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the merged report.")] = None,
) -> None:
    """Print and merge stored reports, and exit with their verdict."""
    from rankproof.report.html.page import render_html
    from rankproof.report.junit import render_junit
    from rankproof.report.merging import merge_runs, merged_document, overview
    from rankproof.report.reading import find_files, is_merge, read_reports

    files = find_files(paths, output=json)
    # An earlier merge may be added to in place, since the new one holds all that it did.
    kept = [file for file in files if not (json and is_same_file(file, json) and is_merge(json))]
    _check_outputs({"--html": html, "--junit": junit, "--json": json}, kept)
    runs = merge_runs([stored for file in files for stored in read_reports(file)])
    whole = overview(runs)
    try:
        if html is not None:
            save(html, render_html(runs))
        if junit is not None:
            save(junit, render_junit(runs))
        if json is not None:
            save_json(json, merged_document(runs))
    finally:
        print_report(whole)
    raise typer.Exit(whole.exit_status)


def _check_outputs(outputs: dict[str, Path | None], inputs: list[Path]) -> None:
    taken = dict.fromkeys(inputs, "one of the reports to read")
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path)
        for other, role in taken.items():
            if is_same_file(path, other) and not path.is_char_device():
                raise UsageError(f"{flag} {path} would overwrite {role}: choose another name")
        taken[path] = f"the file of {flag}"
