"""The laws that hold for any script: finite and equal weights, different data, and a scale that no spelling decides."""

from pathlib import Path

import pytest
from support.grad_batch import check_all, kinds, passed

SCRIPT = Path(__file__).parent / "scripts" / "laws.py"
# Correct scripts, and the check that must show them right.
CORRECT = {
    "constant": "replay",
    "half": "replay",
    "draws lock": "replay",
    "mixed blank": "derivative",
    "fused": "derivative",
    "stop-gradient": "weights",
    "loader evaluate": "replay",
    "loader repeats": "replay",
    "recomputed noisy-hook refills": "replay",
    "side-passes": "weights",
    "clears-even": "weights",
    "selective": "weights",
    "recomputed reentrant reseeds": "weights",
}
# Each fault's kind, and words that its finding must have.
FAULTY = {
    "bug-nan": ("not-finite", "rank 1 has a NaN or an infinity in step 3, first in its loss"),
    "signs bug-nan": ("not-finite", "in step 3"),
    "bug-unshared": ("weights-differ", "the update is never shared"),
    "mixed bug-one-seed": ("duplicate-samples", "the same batches"),
    "mixed blank bug-no-gradient": ("gather-without-gradient", "carries no gradient"),
    "bug-rate": ("settings-differ", "lr is 0.05 on rank 0 and 0.1 on rank 1 in step 2"),
    "bug-state": ("weights-differ", "after step 5"),
    "bug-one-seed": ("duplicate-samples", "ranks 0, 1 train on the same batches"),
    "bug-spelt": ("divided-twice", "0.500 of the right one"),
    "constant bug-spelt": ("divided-twice", "0.500 of the right one"),
    "bug-global-count": ("divided-twice", "0.500 of the right one"),
    "bug-skips": ("weights-differ", "rank 1 has skipped step 2,"),
    "bug-noise": ("replicas-differ", "each rank then changes its own"),
    "bug-added-late": ("not-reduced", "3.weight"),
    "bug-skips first": ("weights-differ", "rank 1 has skipped step 1,"),
    "bug-listed-twice": ("applied-twice", "lists trunk.0.weight more than once"),
    "recomputed bug-redrawn": ("passes-differ", "recomputes the block with the Dropout at"),
    "recomputed reentrant bug-redrawn": ("passes-differ", "recomputes the block with the Dropout at"),
    "bug-overwritten": ("passes-differ", "shape [4, 6] to DistributedDataParallel is overwritten"),
    "viewed bug-overwritten": ("passes-differ", "is overwritten"),
    "recomputed functional bug-redrawn": ("passes-differ", "recomputes the block with the Tanh at"),
    "recomputed forked bug-redrawn": ("passes-differ", "with other random numbers"),
    "later bug-overwritten": ("passes-differ", "is overwritten"),
    "outside": ("not-reduced", "experts.weight"),
}
# Each warning's kind, and its check.
WARNED = {
    "by-hand bug-one-stream": ("duplicate-samples", "samples"),
    "bug-one-fetch": ("duplicate-samples", "samples"),
    "loader bug-one-order": ("same-order", "samples"),
    "evaluate bug-padding-counted": ("evaluation-padding", "samples"),
    "bug-cleared": ("gradient-discarded", "weights"),
    "bug-cleared later": ("gradient-discarded", "weights"),
    "bug-replaced": ("gradient-discarded", "weights"),
    "bug-two-optimizers": ("applied-twice", "weights"),
}


def job(line, **options):
    return {"script": SCRIPT, "args": line.split(), **options}


@pytest.fixture(scope="module")
def reports():
    jobs = {line: job(line) for line in (*CORRECT, *FAULTY)} | {line: job(line, replay=False) for line in WARNED}
    jobs["private"] = job("outside", private=["experts", "nothing.*"])
    jobs["declared"] = job("constant", loss_scale=10, replay=False)
    jobs["misdeclared"] = job("constant", loss_scale=1)
    jobs["no control"] = job("constant", replay=False)
    jobs["written in"] = job("written-in")
    jobs["subgroups"] = job("bug-subgroup", ranks=4)
    jobs["most cleared"] = job("bug-most-cleared", replay=False)
    jobs["detached"] = job("detached recomputed reseeds")
    jobs["copied"] = job("copied detached")
    jobs["unconfirmed"] = job("bug-overwritten", replay=False)
    return check_all(jobs)


@pytest.mark.parametrize("line", CORRECT)
def test_a_correct_script_passes_with_no_warning(reports, line):
    report = reports[line]
    assert (report["verdict"], report["findings"], report["warnings"]) == ("pass", [], [])
    assert {"weights", CORRECT[line]} <= passed(report), report["checks"]


@pytest.mark.parametrize("line", FAULTY)
def test_a_broken_law_is_named(reports, line):
    kind, words = FAULTY[line]
    assert (kinds(reports[line]), words in reports[line]["summary"]) == ([kind], True), reports[line]["summary"]


@pytest.mark.parametrize("line", WARNED)
def test_a_doubt_warns(reports, line):
    kind, check = WARNED[line]
    assert (reports[line]["verdict"], kinds(reports[line], "warnings")) == ("pass", [kind])
    assert reports[line]["summary"].endswith(f"; {check} warned")


def test_a_hazard_only_warns_without_the_derivative(reports):
    assert (reports["unconfirmed"]["verdict"], kinds(reports["unconfirmed"], "warnings")) == ("pass", ["passes-differ"])


def test_an_input_that_the_graph_does_not_hold_may_be_overwritten(reports):
    assert (reports["copied"]["verdict"], reports["copied"]["warnings"]) == ("pass", [])


def test_replicas_that_reduce_in_separate_groups_are_told_so(reports):
    assert kinds(reports["subgroups"]) == ["not-reduced"]
    assert reports["subgroups"]["summary"].endswith("rank 0 reduces its gradients only within ranks 0, 1")


def test_discarded_gradients_count_against_a_pass(reports):
    assert reports["most cleared"]["verdict"] == "inconclusive"
    assert "only 1 of 4 parameters" in reports["most cleared"]["summary"]


def test_a_pass_says_if_the_gradient_is_not_the_derivative(reports):
    assert (reports["detached"]["verdict"], reports["detached"]["warnings"]) == ("pass", [])
    assert "put it off the loss's derivative" in reports["detached"]["summary"]


def test_a_guess_names_the_flag_that_settles_it(reports):
    assert reports["outside"]["findings"][0]["details"][-1].endswith("--private experts")
    assert reports["private"]["verdict"] == "pass"
    assert "--private matches no parameter: nothing.*" in reports["private"]["notes"]


def test_a_constant_is_settled_by_one_rank_or_by_the_flag(reports):
    assert any("total 10 on one rank too" in note for note in reports["constant"]["notes"])
    assert reports["no control"]["warnings"][0]["details"][-1].endswith("--loss-scale 10")
    assert (reports["declared"]["verdict"], reports["declared"]["warnings"]) == ("pass", [])
    assert kinds(reports["misdeclared"]) == ["wrong-scale"]


def test_a_constant_that_equals_the_number_of_ranks_warns(reports):
    assert (reports["written in"]["verdict"], kinds(reports["written in"], "warnings")) == ("pass", ["divided-twice"])


def test_padding_that_a_fused_loss_ignores_is_no_token(reports):
    assert not [note for note in reports["fused"]["notes"] if "the weights total" in note]
    assert [row["scale"] for row in reports["fused"]["parameters"]] == pytest.approx([1] * 8, abs=0.02)


def test_the_last_line_has_the_checks_the_steps_and_the_parameters(reports):
    assert reports["half"]["summary"] == (
        "the optimizer received the gradient of the whole batch on 2 ranks, for 4 of 4 parameters; "
        "finite, replicas, weights passed in 5 steps; replay passed in 1 step; names, collectives, samples passed"
    )
