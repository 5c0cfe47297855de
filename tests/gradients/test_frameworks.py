"""A correct and a wrong script under each framework."""

import os
from pathlib import Path

import pytest
from support.command import needs
from support.grad_batch import check_all, kinds, passed

SCRIPT = Path(__file__).parent / "scripts" / "frameworks.py"
# Each correct script has the check that must show it right, and each wrong one its finding.
QUICK = {
    "fsdp1": "derivative",
    "fsdp1 bug-padded": "mean-of-means",
    "fsdp1 orig dropout": "derivative",
    "fsdp1 orig bug-clip": "clipped-by-local-norm",
    "dtensor sequence": "replay",
    "dtensor sequence bug-plain-norm": "not-reduced",
    "pipeline tied": "derivative",
    "pipeline tied bug-untied": "not-reduced",
    "pipeline tied bug-tie-averaged": "parameter-scale",
    "compiled": "replay",
    "compiled bug-padded": "mean-of-means",
    "in_optimizer": "replay",
    "in_optimizer bug-unreduced": "not-reduced",
    "zero_by_hand bug-unshared": "weights-differ",
    "context": "derivative",
    "context bug-backward": "derivative-differs",
}
MORE = {
    "fsdp1 bfloat16": "derivative",
    "fsdp1 bug-clip": "clipped-by-local-norm",
    "fsdp1 orig bug-twice": "divided-twice",
    "fsdp1 bug-same-data": "duplicate-samples",
    "dtensor": "replay",
    "dtensor sequence dropout": "derivative",
    "dtensor bug-twice": "divided-twice",
    "pipeline gpipe": "derivative",
    "pipeline bug-clip": "clipped-by-local-norm",
    "zero_bubble": "derivative",
    "zero_bubble bug-depth": "not-divided",
    "pipeline bug-depth": "not-divided",
    "pipeline bug-first-stage": "parameter-scale",
    "pipeline bug-padded": "mean-of-means",
    "in_optimizer bug-padded": "mean-of-means",
    "zero_by_hand": "replay",
}
ON_FOUR_RANKS = {
    "pipeline tied": "derivative",
    "pipeline bug-unreduced": "not-reduced",
    "pipeline bug-same-data": "duplicate-samples",
    "fsdp1 orig": "derivative",
}
DEEPSPEED = {
    "zero 1": "derivative",
    "zero 1 bug-padded": "mean-of-means",
    "zero 2": "derivative",
    "zero 2 bfloat16": "derivative",
    "zero 2 bug-depth": "divided-twice",
    "zero 3": "derivative",
    "zero 3 bug-twice": "divided-twice",
}


def run(lines, env=None, **options):
    return check_all({line: {"script": SCRIPT, "args": line.split(), **options} for line in lines}, env=env)


def assert_true_verdict(line, report, expected):
    if "bug-" in line:
        assert kinds(report)[:1] == [expected], (line, report["summary"], report["checks"])
    else:
        assert (report["verdict"], report["warnings"]) == ("pass", []), (line, report["summary"])
        assert {"weights", expected} <= passed(report), (line, report["checks"])


@pytest.fixture(scope="module")
def reports():
    return run(QUICK)


@pytest.mark.parametrize("line", QUICK)
def test_each_script_gets_its_true_verdict(reports, line):
    assert_true_verdict(line, reports[line], QUICK[line])


def test_the_derivative_names_the_wrong_parameter_and_its_factor(reports):
    (finding,) = reports["pipeline tied bug-tie-averaged"]["findings"]
    assert (finding["parameters"], finding["scale"]) == (["0.weight = 1.weight"], pytest.approx(0.5, rel=0.02))


def test_the_topology_has_the_stages_and_their_tied_weight(reports):
    placements = {placed["role"]: placed for placed in reports["pipeline tied"]["placements"]}
    assert (placements["replicated"]["parameters"], placements["replicated"]["groups"]) == (
        ["0.weight = 1.weight"],
        [[0, 1]],
    )
    assert placements["private"]["groups"] == [[0], [1]]


def test_where_activations_cross_ranks_agreement_alone_is_inconclusive():
    (report,) = run(["context bug-backward"], replay=False).values()
    assert (report["verdict"], {"replicas", "weights"} <= passed(report)) == ("inconclusive", True)
    assert "--no-replay was given" in report["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize(("expected", "ranks"), [(QUICK | MORE, 2), (ON_FOUR_RANKS, 4)], ids=["2", "4"])
def test_the_verdicts_hold_on_other_seeds(expected, ranks, seed):
    for line, report in run(expected, seed=seed, ranks=ranks).items():
        assert_true_verdict(line, report, expected[line])


@pytest.mark.slow
def test_deepspeed_gets_true_verdicts_at_every_stage():
    needs("RANKPROOF_DEEPSPEED" in os.environ, "RANKPROOF_DEEPSPEED")
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), os.environ["RANKPROOF_DEEPSPEED"])))
    for line, report in run(DEEPSPEED, env=os.environ | {"PYTHONPATH": path}).items():
        assert_true_verdict(line, report, DEEPSPEED[line])
