"""How many findings each planted fault gives, and each pair of faults: one for each, of the fault's own kind."""

from collections import Counter

import pytest
from support.recorded import FAULTS, failures_of, pairs_of

from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.sim.catalogue import CATALOGUE

# Every kind, and the faults that look like another kind in some cases.
REPRESENTATIVE = """unwritten-bytes zeroed misplaced shifted-byte stale-part dropped-part wrong-op rccl-745 precision
    bit-flip-link overrun input-changed garbage error""".split()


def kinds_found(failures):
    return sorted(cause.kind for cause in find_causes(failures))


def misjudged_pairs(names, **recording):
    """The kinds found for each pair that does not give exactly its two, and how many pairs there are."""
    pairs = pairs_of({name: failures_of(name, **recording) for name in names})
    found = {pair: kinds_found(failures) for pair, failures in pairs}
    true = {pair: sorted(CATALOGUE[name].kind for name in pair[:2]) for pair in found}
    return {pair: kinds for pair, kinds in found.items() if kinds != true[pair]}, len(found)


@pytest.mark.parametrize(
    "name", [name if name in REPRESENTATIVE else pytest.param(name, marks=pytest.mark.slow) for name in FAULTS]
)
def test_one_fault_is_one_finding_of_its_kind(name):
    assert kinds_found(failures_of(name)) == [CATALOGUE[name].kind]


def test_two_faults_are_two_findings_of_their_kinds():
    wrong, pairs = misjudged_pairs(REPRESENTATIVE)
    assert pairs > 300
    # Known to be wrong: a fault that has no explanation, or that spares sums, is taken for part of the other.
    assert [pair for pair in wrong if {"garbage", "rccl-745"}.isdisjoint(pair)] == []
    assert len(wrong) <= 63


@pytest.mark.slow
def test_nearly_all_pairs_of_faults_are_two_findings_of_their_kinds():
    wrong, pairs = misjudged_pairs(FAULTS)
    assert pairs > 4500
    # Known to be wrong, by the number of findings that they give.
    assert Counter(map(len, wrong.values())) <= Counter({1: 485, 2: 2, 3: 12})
