"""The HTML report, as Chromium draws it."""

from urllib.parse import unquote

import pytest
from support.browser import open_browser, show
from support.reports import MINIMAL, gathered, misplaced, run_report, store, sweep

from rankproof.model.report import Finding, Table
from rankproof.model.sweep import Cell, Link, Picture, Piece

# The lowest contrast of any visible text against the nearest background behind it, by WCAG 2's formula.
LOWEST_CONTRAST = """
const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, at) => sum + value * [0.2126, 0.7152, 0.0722][at], 0.05);
const behind = each => getComputedStyle(each).backgroundColor.startsWith("rgba")
    ? behind(each.parentElement) : getComputedStyle(each).backgroundColor;
return Math.min(...[...document.body.querySelectorAll("*")]
    .filter(each => [...each.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
    .map(each => light(getComputedStyle(each).color) / light(behind(each)))
    .map(ratio => Math.max(ratio, 1 / ratio)));
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def draw(browser, tmp_path):
    """Opens the reports' page, and gives a function from a selector to the visible text of what it matches."""

    def open_page(*reports, **screen):
        paths = [store(tmp_path / f"{number}.json", report) for number, report in enumerate(reports)]
        assert run_report(*paths, "--html", tmp_path / "r.html").status != 2
        show(browser, tmp_path / "r.html", **screen)
        return lambda selector: [" ".join(text.split()) for text in each(browser, selector, "it.innerText")]

    return open_page


def each(browser, selector, expression):
    return browser.execute_script(
        f"return [...document.querySelectorAll(arguments[0])].map(it => {expression})", selector
    )


def links(ranks, wrong=(), slow=(), speed=lambda sender, receiver: 2**30):
    pairs = [(sender, receiver) for sender in range(ranks) for receiver in range(ranks) if sender != receiver]
    return tuple(Link(*pair, 40, 7 * (pair in wrong), speed(*pair) / (4 if pair in slow else 1)) for pair in pairs)


def everything():
    return sweep(
        misplaced(script="print('hi')\n", replay="T" * 400),
        warnings=(Finding(kind="disagreement", summary="versions differ"),),
        grid=(Cell("reduce", 4, 1, 0, 0, ("4 B: eager",)), Cell("reduce", 8, 0, 1, 0), Cell("gather", 8, 0, 0, 1)),
        links=links(3, wrong=[(0, 1)], slow=[(2, 0)]),
        roster={"host": {"a": ((0, 1),), "b": ((1, 3),)}, "software:MPICH": {"5.0": ((0, 2),), "4.2": ((2, 3),)}},
        tables=(Table("Weights", ("rank", "weight"), (("0", "0.72"), ("1", "1.38"))),),
        simulated=True,
    )


def test_a_wrong_piece_lies_where_its_bytes_do_in_the_colour_of_their_source(browser, draw):
    texts = draw(sweep(misplaced()))
    assert texts("h1") == ["FAIL quick sweep of mpi, 3 ranks, seed 0"]
    assert texts(".owner")[:3] == ["rank 0 ✓", "rank 1 ✓", "rank 2 ✕"]
    assert texts(".piece.wrong") == ["✕ rank 1 [0..49]"]
    place = "[it.offsetLeft, it.offsetWidth].map(pixels => pixels / it.parentElement.offsetWidth)"
    assert each(browser, ".piece.wrong", place) == [pytest.approx([200 / 1200, 200 / 1200], abs=0.005)]
    hues = each(browser, ".buffer:nth-child(3) .piece", "getComputedStyle(it).getPropertyValue('--hue')")
    assert hues[1] == hues[2] and len(set(hues)) == 3


def test_one_wrong_byte_at_the_end_of_a_gigabyte_still_shows(browser, draw):
    pieces = Piece(0, 2**30 - 1, "right"), Piece(2**30 - 1, 2**30, "bit-flip", "bit 3")
    draw(sweep(misplaced(pictures=(Picture(1, "output", 2**30, pieces),))))
    [(width, beyond, title)] = each(
        browser,
        ".piece.wrong",
        "[it.offsetWidth, it.offsetLeft + it.offsetWidth - it.parentNode.offsetWidth, it.title]",
    )
    assert width >= 5 and beyond <= 1
    assert title == "bytes 1073741823: bit-flip: bit 3"


def test_the_grid_marks_outcomes_and_switches_with_more_than_colour(browser, draw):
    texts = draw(everything())
    assert texts(".grid tbody tr") == ["reduce ✓ ✕", "gather /"]
    assert each(browser, ".grid td.switch", "it.title") == [
        "reduce, 4 B to under 8 B: 1 passed, 0 failed, 0 unsupported\nswitch at 4 B: eager"
    ]
    assert texts(".switches li") == ["1 4 B: eager"]


def test_the_matrix_shows_each_directions_bandwidth_and_the_wrong_and_slow_ones(draw):
    assert draw(sweep(links=links(3, wrong=[(0, 1)], slow=[(2, 0)])))(".links tbody tr") == [
        "from 0 ✕ 7 of 40 wrong 1.07 GB/s ✓ 1.07 GB/s",
        "from 1 ✓ 1.07 GB/s ✓ 1.07 GB/s",
        "from 2 ▼ 268 MB/s slow: 25% of median ✓ 1.07 GB/s",
    ]


def test_a_cable_is_not_slow_for_being_slower_than_shared_memory(draw):
    mixed = links(5, speed=lambda sender, receiver: 2**28 if 4 in (sender, receiver) else 2**34)
    assert draw(sweep(links=mixed, roster={"host": {"a": ((0, 4),), "b": ((4, 5),)}}))("td.slow") == []


def test_among_thousands_of_ranks_the_bad_link_is_drawn(browser, draw):
    ring = tuple(Link(rank, (rank + 1) % 2048, 9, int(rank == 2000), 1e9) for rank in range(2048))
    assert len(draw(sweep(ranks=2048, links=ring))(".links tbody tr")) == 24
    assert each(browser, ".links .fail", "it.title") == ["rank 2000 to rank 2001: 1 of 9 calls wrong"]


def test_hosts_and_versions_are_listed_and_a_difference_is_marked(draw):
    rows = draw(everything())("tr")
    assert "host a on rank 0 b on ranks 1..2" in rows
    assert "MPICH ≠ differs 5.0 on ranks 0..1 4.2 on rank 2" in rows


def test_an_unknown_commands_tables_and_fields_are_all_drawn(browser, draw):
    finding = {"kind": "novel", "summary": "new", "where": {"file": "a.bin", "at": [[0, 4]]}}
    table = {"title": "Ragged", "columns": ["a", "b"], "rows": [["1"], ["2", "3", "4"]]}
    extra = {"command": "future", "verdict": "fail", "findings": [finding], "tables": [table], "links": [{"to_do": 0}]}
    texts = draw(MINIMAL | extra)
    each(browser, "details", "it.open = true")
    assert {"where file a.bin at [[0, 4]]", "2 3 4", "links to do 0"} <= set(texts("tr"))


def test_several_reports_are_listed_worst_first_and_linked(browser, draw):
    texts = draw(MINIMAL, MINIMAL | {"verdict": "inconclusive"}, sweep(misplaced()))
    assert texts("nav .outcome") == ["✕ FAIL", "? INCONCLUSIVE", "✓ PASS"]
    targets = each(browser, "nav a", "document.querySelector(it.hash + ' .verdict').innerText")
    assert targets == ["FAIL", "INCONCLUSIVE", "PASS"]


def test_markup_in_a_report_stays_text(browser, draw):
    text = "\"'></style></title><img src=x onerror=alert(1)><script>alert(1)</script>&amp;"
    piece = Piece(0, 4, text, text)
    finding = misplaced(kind=text, title=text, summary=text, replay=text, script=text, pictures=(gathered(0, piece),))
    grid, roster, table = (
        (Cell(text, 4, 1, 0, 0, (text,)),),
        {text: {text: ((0, 3),)}},
        Table(text, (text,), ((text,),)),
    )
    texts = draw(sweep(finding, title=text, notes=(text,), grid=grid, roster=roster, tables=(table,), backend=text))
    assert texts("img, script") == []
    assert texts(".what") == texts(".kind") == texts(".notes li") == [text]
    [address] = each(browser, "a[download]", "it.href")
    assert unquote(address.partition(",")[2]) == text


def test_the_page_fetches_nothing(browser, draw):
    browser.get_log("browser")
    draw(everything())
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    addresses = each(browser, "[src], [href]", "it.getAttribute('src') || it.getAttribute('href')")
    assert all(address.startswith(("data:", "#")) for address in addresses)


def test_text_is_readable_in_light_and_in_dark(browser, draw):
    backgrounds = set()
    for scheme in ("light", "dark"):
        draw(everything(), MINIMAL, MINIMAL | {"verdict": "inconclusive"}, scheme=scheme)
        assert browser.execute_script(LOWEST_CONTRAST) >= 4.5
        backgrounds.update(each(browser, "body", "getComputedStyle(it).backgroundColor"))
    assert len(backgrounds) == 2


def test_nothing_runs_off_a_phones_screen(browser, draw):
    draw(everything(), MINIMAL, width=360)
    each(browser, "details", "it.open = true")
    assert each(browser, "html", "it.scrollWidth") == [360]


def test_a_hang_shows_who_waited_and_who_never_arrived(draw):
    texts = draw(sweep(misplaced(kind="hang", pictures=(), ranks=(0, 1), missing=(3,)), ranks=4))
    assert texts(".ranks .piece") == ["ranks 0, 1 saw it", "rank 2", "rank 3 never arrived"]


def test_grads_weights_scales_and_residuals_are_drawn_against_1(browser, draw):
    weights = [
        {"step": 1, "ranks": [rank], "microbatch": 0, "tokens": tokens, "share": 0.5, "weight": weight}
        for rank, tokens, weight in ((0, 30, 0.5), (1, 6, 2.0))
    ]
    parameters = [
        {"name": name, "check": "replay", "step": 1, "scale": scale, "residual": residual}
        for name, scale, residual in (("fine", 1, 0), ("halved", 0.5, 1e-7), ("infinite", None, None))
    ]
    grad = MINIMAL | {"command": "grad", "weights": weights, "parameters": parameters}
    assert draw(grad)(".ratios tbody tr") == [
        "1 rank 0 0 30 0.5 0.500",
        "1 rank 1 0 6 0.5 2.000",
        "infinite replay 1 - -",
        "halved replay 1 0.5000 1.0e-07",
        "fine replay 1 1.0000 0.0e+00",
    ]
    assert each(browser, ".gauge i", "[it.offsetLeft, it.offsetWidth]")[:2] == [[0, 90], [90, 90]]
    assert "novel" in draw(grad | {"weights": [weights[0] | {"novel": 1}]})("th")


def test_an_overrun_is_drawn_outside_its_buffer(browser, draw):
    pieces = Piece(-4, 0, "overrun"), Piece(0, 12, "right")
    assert draw(sweep(misplaced(pictures=(Picture(2, "output", 12, pieces),))))(".axis span") == ["-1", "0", "3"]
    assert each(browser, ".piece", "it.offsetLeft / it.parentNode.offsetWidth") == pytest.approx([0, 0.25], abs=0.01)
