"""How many findings each planted fault gives, and each pair of faults: one for each, of the fault's own kind."""

from collections import Counter

import pytest
from support.recorded import FAULTS, failures_of, pairs_of

from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.sim.catalog import CATALOG

# Every kind, and the faults that look like another kind in some cases.
REPRESENTATIVE = """unwritten-bytes zeroed misplaced shifted-byte stale-part dropped-part wrong-op rccl-745 precision
    bit-flip-link overrun input-changed garbage error""".split()


def kinds_found(failures):
    return sorted(cause.kind for cause in find_causes(failures))


def misjudged_pairs(names):
    """The kinds found for each pair that does not give exactly its two, and how many pairs there are."""
    pairs = pairs_of({name: failures_of(name) for name in names})
    found = {pair: kinds_found(failures) for pair, failures in pairs}
    true = {pair: sorted(CATALOG[name].kind for name in pair[:2]) for pair in found}
    return {pair: kinds for pair, kinds in found.items() if kinds != true[pair]}, len(found)


@pytest.mark.parametrize(
    "name", [name if name in REPRESENTATIVE else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]
)
def test_one_fault_is_one_finding_of_its_kind(name):
    assert kinds_found(failures_of(name)) == [CATALOG[name].kind]


def test_partial_sums_that_are_rounded_are_explained_with_only_two_ranks():
    assert kinds_found(failures_of("rounded-partial-sums", ranks=2)) == ["precision"]


def test_two_faults_are_two_findings_of_their_kinds():
    wrong, pairs = misjudged_pairs(REPRESENTATIVE)
    assert pairs > 300
    # Known to be wrong: a fault with little or no explanation, or that spares sums, is taken for part of the other.
    weak = {"garbage", "rccl-745", "unwritten-bytes", "bit-flip-link"}
    assert [pair for pair in wrong if weak.isdisjoint(pair)] == []
    assert all(len(kinds) == 1 for kinds in wrong.values())
    assert len(wrong) <= 35


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "seed"), [(2, 5), (5, 11), (7, 9)])
def test_one_fault_is_one_finding_on_other_ranks_and_seeds(ranks, seed):
    found = {name: kinds_found(failures_of(name, ranks, seed)) for name in FAULTS}
    assert found == {name: [CATALOG[name].kind] for name in FAULTS}


@pytest.mark.slow
def test_nearly_all_pairs_of_faults_are_two_findings_of_their_kinds():
    wrong, pairs = misjudged_pairs(FAULTS)
    assert pairs > 4500
    assert len(wrong) <= 0.06 * pairs, Counter(map(len, wrong.values()))
