"""What can be checked of the manual without running its examples."""

import re
from typing import get_args

import pytest
from support import known_bugs_table
from support.command import ROOT

from rankproof.collectives.verdict.known import known_bugs
from rankproof.model.audit import ShardKind
from rankproof.model.diff import DiffKind
from rankproof.model.grad import GradKind
from rankproof.model.guard import GuardKind
from rankproof.model.sweep import SweepKind

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


def text_of(page):
    """Return a page without its fenced code, where `#` starts no heading and brackets are no link."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", text_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text_of(page)) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS.glob("*.md")} <= set(relative_links(README))


def test_the_table_of_known_bugs_is_what_known_toml_generates():
    page = known_bugs_table.PAGE.read_text(encoding="utf-8")
    assert page == known_bugs_table.with_current_table(page), "run python tests/support/known_bugs_table.py"


def test_every_known_bug_has_a_defined_status_and_flags_that_reach_it():
    page = text_of(known_bugs_table.PAGE)
    assert [bug.name for bug in known_bugs() if f"\n| {bug.status.split()[0]} |" not in page] == []
    assert [bug.name for bug in known_bugs() if f"\n| `{bug.name}` | `--backend " not in page] == []


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("findings.md", SweepKind),
        ("grad.md", GradKind),
        ("checkpoints.md", ShardKind),
        ("diff.md", DiffKind),
        ("guard.md", GuardKind),
    ],
    ids=["sweep", "grad", "audit", "diff", "guard"],
)
def test_every_kind_of_finding_is_named_on_its_page(name, kinds):
    page = text_of(DOCS / name)
    assert [kind for kind in get_args(kinds) if f"`{kind}`" not in page] == []
