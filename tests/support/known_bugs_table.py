"""Generates the table of docs/known-bugs.md from `known.toml`. Run this file to update the page."""

from pathlib import Path

from rankproof.collectives.verdict.known import KnownBug, known_bugs

PAGE = Path(__file__).parents[2] / "docs" / "known-bugs.md"
_HEADER = "| bug | releases | what goes wrong | status | upstream |\n|---|---|---|---|---|\n"


def with_current_table(page: str) -> str:
    """Return the page with its table of bugs, which ends at the first blank line, made anew."""
    before, after = page.split(_HEADER)
    rows = "\n".join(_row(bug) for bug in sorted(known_bugs(), key=lambda bug: bug.name))
    return before + _HEADER + rows + after[after.index("\n\n") :]


def _row(bug: KnownBug) -> str:
    releases = f"{bug.library.removesuffix(' *')} {' to '.join(dict.fromkeys(bug.versions))}"
    upstream = "none known"
    if bug.upstream:
        *_, repository, _, number = bug.upstream.split("/")
        upstream = f"[{repository}#{number}]({bug.upstream})"
    return f"| `{bug.name}` | {releases} | {bug.summary} | {bug.status} | {upstream} |"


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
