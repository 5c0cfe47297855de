from itertools import permutations
from math import ceil, log2

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.launchers import QUIET_MPI
from support.shim import plant

import rankproof
from rankproof.collectives.blame.judge import judge
from rankproof.collectives.blame.narrowing import PANEL, choose_panel, narrow
from rankproof.collectives.evidence import Halt
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import conclude
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Link


def blame_of(fault, ranks, ops="all_gather"):
    options = {"sizes": "256", "dtypes": "int32", "reduce": "sum", "explain_time": 6}
    (finding,) = rankproof.sweep(backend="sim", ranks=ranks, fault=fault, ops=ops, **options).findings
    return finding.blame.culprit, finding.blame.ranks


def verdict(size, wrong, per_host=1, calls=8):
    links = [Link(a, b, calls, int(wrong(a, b))) for a, b in permutations(range(size), 2)]
    blame = judge(links, Hosts([f"host{rank // per_host}" for rank in range(size)]), "pairs")
    return blame.culprit, blame.ranks


@pytest.mark.parametrize("ops", ["all_gather", "all_reduce", "broadcast", "send_recv"])
@pytest.mark.parametrize(
    ("where", "expected"),
    [("link=1-2", ("link", (1, 2))), ("sender=3", ("sender", (3,))), ("receiver=0", ("receiver", (0,)))],
)
def test_a_link_a_sender_and_a_receiver_are_told_apart(where, expected, ops):
    assert blame_of(f"bit-flip:{where}", 4, ops) == expected


def test_a_link_and_a_host_are_found_among_many_ranks():
    assert blame_of("bit-flip:link=11-52", 64) == ("link", (11, 52))
    assert blame_of("bit-flip:host=3,per_host=4", 24) == ("host", (12, 13, 14, 15))


@pytest.mark.parametrize(
    ("fault", "where", "expected"),
    [("sent-bit", {"rank": 2}, ("sender", (2,))), ("bit", {"op": "all_gather"}, ("library", ()))],
)
def test_beneath_real_mpi_a_bad_sender_is_told_from_a_library_bug(fault, where, expected, monkeypatch):
    for name, value in (QUIET_MPI | plant(fault, **where)).items():
        monkeypatch.setenv(name, value)
    report = rankproof.sweep(backend="mpi", ranks=3, ops="all_gather", sizes="256", dtypes="int32", explain_time=10)
    assert [(finding.blame.culprit, finding.blame.ranks) for finding in report.findings] == [expected]


def test_two_ranks_decide_nothing():
    assert blame_of("bit-flip:link=0-1", 2) == ("undecided", ())


def test_a_fault_in_every_pair_is_the_librarys():
    assert verdict(4, lambda a, b: 8 * (b > a)) == ("library", ())


def test_two_bad_links_are_not_laid_on_one_rank():
    assert verdict(6, lambda a, b: 8 * ((a, b) in [(0, 1), (2, 3)])) == ("undecided", ())
    assert verdict(8, lambda a, b: 8 * ((a, b) in [(0, 1), (0, 3)]))[0] == "undecided"


def test_a_few_rare_faults_decide_nothing():
    assert verdict(3, lambda a, b: 2 * (b == 1), calls=5000) == ("undecided", ())
    assert verdict(3, lambda a, b: 9 * (b == 1), calls=5000) == ("receiver", (1,))


def test_a_cable_between_hosts_of_several_ranks_is_named_only_if_there_is_a_third_host():
    assert verdict(6, lambda a, b: 8 * ({a // 2, b // 2} == {0, 2}), per_host=2) == ("link", (0, 4))
    assert verdict(4, lambda a, b: 8 * (a // 2 != b // 2), per_host=2) == ("undecided", ())


@given(st.data(), st.integers(9, 4096))
def test_narrowing_finds_any_link_in_logarithmic_rounds(data, size):
    link = data.draw(st.sets(st.integers(0, size - 1), min_size=2, max_size=2))
    rounds = []

    def failing(groups):
        rounds.append(groups)
        return [group for group in groups if link <= set(group)]

    found = narrow(tuple(range(size)), failing)
    assert set(found.group) == link and not found.disjoint
    assert len(rounds) <= ceil(log2(size)) + 1
    panel = choose_panel(found.group, Hosts([str(rank // 8) for rank in range(size)]))
    assert link <= set(panel) and len(panel) == PANEL


def test_a_rank_that_dies_before_the_first_case_is_blamed():
    died = Halt("crash", "rank 1 was killed", ((1, 2),), missing=((1, 2),))
    report = conclude(Ledger(halts=[died]), Options(backend="mpi"), 3)
    assert (report.findings[0].title, report.findings[0].blame.ranks) == ("rank 1 died, before the first case", (1,))
    assert report.summary.startswith("rank 1 died; ")


@pytest.mark.parametrize(
    ("missing", "culprit", "who"),
    [((2, 3), "host", "b (ranks 2, 3)"), ((2,), "rank", "b (rank 2)"), ((4,), "rank", "rank 4")],
)
def test_missing_ranks_are_named_with_their_host_if_it_is_known(missing, culprit, who):
    blame = Hosts(["a", "a", "b", "b", ""]).blame_missing(missing, died=False)
    assert (blame.culprit, blame.headline) == (culprit, f"{who} stopped responding")
