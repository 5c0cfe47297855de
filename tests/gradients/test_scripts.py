"""Real scripts on real ranks. Those in one list are checked after one import of torch."""

from pathlib import Path

import pytest
from support.command import ROOT
from support.grad_batch import check_all, kinds, passed

SCRIPTS, EXAMPLES = Path(__file__).parent / "scripts", ROOT / "examples" / "training"

# Each pair's true mechanism, and words that its finding must have.
PAIRS = {
    "mean_of_means": ("mean-of-means", "weigh 1.38, on rank 0 in microbatch 2 0.72"),
    "divided_twice": ("divided-twice", "every gradient is 0.500 of the right one: divided by the 2 ranks twice"),
    "finished_rank": ("finished-rank-counted", "0.500 of the right one: rank 1 had finished"),
    "sync_flag_late": ("microbatch-not-reduced", "set after the forward pass"),
    "module_bypass": ("not-reduced", "bypasses the DDP wrapper"),
    "sampler_padding": ("sampler-padding", "pads 21 samples to 22"),
    "clip_local_shard": ("clipped-by-local-norm", "0.158 on rank 0, 0.214 on rank 1"),
    "gather_no_grad": ("gather-without-gradient", "with the same loss"),
    "parameter_order": ("parameter-order", "heads.gate.weight on rank 0 to heads.value.weight on rank 1"),
    "expert_scale": ("expert-scale", "2.000 times"),
    "fsdp_unused": ("different-parameters", "heads.0.weight on rank 0 to heads.1.weight on rank 1"),
    "clip_one_rank": ("clipped-unevenly", "not at all on rank 1"),
}
# Correct scripts, and whether the replay applies to them.
CORRECT = {
    "loop.py dropout checkpoint": True,
    "loop.py batchnorm": False,
    "loop.py batchnorm compress": False,
    "loop.py autocast wide": True,
    "loop.py clip": True,
    "loop.py frozen tied": True,
    "loop.py unused": False,
    "loop.py optimizers": True,
    "loop.py summed clip": True,
    "loop.py reentrant dropout": True,
    "loop.py accumulate no_sync smooth": True,
    "loop.py scaler float16 autocast clip": True,
    "loop.py scaler fused": True,
    "loop.py manual flat clip-by-hand": True,
    "loop.py manual log-norm clip-value": True,
    "loop.py fsdp wide accumulate mixed clip": True,
    "loop.py bfloat16 accumulate": True,
    "loop.py half-squares": True,
    "loop.py batchmean zero": True,
    "loop.py soft views compress": True,
    "loop.py by-hand workers evaluate": True,
    "loop.py gather": True,
    "loop.py no-loader unseeded noise": False,
    "parallel.py tensor": True,
    "parallel.py dtensor": True,
    "parallel.py tensor_by_hand": False,
    "parallel.py tensor_by_hand all-sharded": False,
    "loop.py summed over-ranks": False,
    "parallel.py adversarial": False,
    "parallel.py join_epochs": True,
    "parallel.py masked_tokens": False,
    "parallel.py no_modules": True,
    "parallel.py one_loader": True,
    "parallel.py own_heads": False,
    "parallel.py blank_head": True,
    "parallel.py scripted": False,
}
FAULTY = {
    "loop.py clip bug-twice": "divided-twice",
    "loop.py manual clip-by-hand bug-undivided": "not-divided",
    "loop.py manual log-norm bug-twice-late": "divided-twice",
    "loop.py fsdp batchnorm autocast dropout bug-twice": "divided-twice",
    "loop.py fsdp bug-sync-off": "not-reduced",
    "loop.py fsdp bug-sync-off later": "not-reduced",
    "loop.py fsdp accumulate bug-sync-first": "microbatch-not-reduced",
    "loop.py terms bug-twice": "divided-twice",
    "loop.py accumulate bug-depth": "not-divided",
    "loop.py accumulate bug-zero-early": "dropped-microbatch",
    "loop.py accumulate summed fixed bug-zero-early": "dropped-microbatch",
    "loop.py accumulate no_sync bug-never-sync": "microbatch-not-reduced",
    "loop.py bug-never-zero": "not-zeroed",
    "loop.py scaler clip bug-scaled-clip": "loss-scale",
    "loop.py manual bug-clip-first": "clipped-before-reduction",
    "loop.py manual bug-missed": "not-reduced",
    "loop.py manual flat bug-order": "parameter-order",
    "loop.py manual bug-weights": "weights-differ",
    "loop.py gather bug-gather dropout": "gather-without-gradient",
    "loop.py bug-no-sampler": "duplicate-samples",
    "loop.py bug-sampler-seed": "overlapping-samples",
    "parallel.py masked_tokens bug-local": "mean-of-means",
    "parallel.py tensor_by_hand bug-twice": "divided-twice",
    "parallel.py tensor_by_hand all-sharded bug-clip": "clipped-by-local-norm",
}
MISMATCHES = ("dtype", "reduction", "layout", "shape", "size", "order", "op")
MISHAPS = ("column", "leaves", "ends", "raises", "raises-and-waits", "dies", "takes-turns", "never-steps")


def job(line, **options):
    script, *args = line.split()
    return {"script": SCRIPTS / script, "args": args, **options}


@pytest.fixture(scope="module")
def reports():
    lines = [*CORRECT, *FAULTY, *(f"mishaps.py {what}" for what in (*MISMATCHES, *MISHAPS))]
    jobs = {line: job(line) for line in lines}
    for name in PAIRS:
        jobs |= {f"{name}/{twin}": {"script": EXAMPLES / name / f"{twin}.py", "strict": True} for twin in ("bug", "ok")}
    jobs["padding foreseen"] = {"script": EXAMPLES / "sampler_padding" / "bug.py", "steps": 1}
    jobs["finish foreseen"] = {"script": EXAMPLES / "finished_rank" / "bug.py", "steps": 1}
    jobs["last batch foreseen"] = job("loop.py uneven", steps=1)
    jobs["leak"] = job("parallel.py adversarial bug-leak", replay=False)
    jobs["one rank"] = job("loop.py accumulate", ranks=1)
    jobs["one rank, faulty"] = job("loop.py accumulate bug-depth", ranks=1)
    jobs["three ranks"] = job("loop.py fsdp wide clip bug-twice", ranks=3)
    jobs["half on three"] = job("loop.py half-squares", ranks=3)
    jobs["no replay"] = job("loop.py gather bug-gather", replay=False)
    jobs["unreadable loss, run again"] = job("loop.py fsdp root")
    jobs["unreadable loss"] = job("loop.py fsdp root", replay=False)
    jobs |= {"spawns": job("alone.py"), "spawns fewer": job("alone.py", ranks=3), "plain": job("alone.py plain")}
    jobs["never synced"] = job("loop.py fsdp bug-sync-off whole")
    jobs["synced once"] = job("loop.py fsdp idle-steps long", replay=False)
    jobs["idle steps"] = job("loop.py fsdp idle-steps", replay=False)
    jobs["asleep"] = job("mishaps.py sleeps", timeout=8)
    return check_all(jobs)


@pytest.mark.parametrize("name", PAIRS)
def test_each_known_bug_is_reported_with_its_mechanism(reports, name):
    report, (kind, words) = reports[f"{name}/bug"], PAIRS[name]
    assert (report["verdict"], kinds(report)) == ("fail", [kind])
    assert words in report["findings"][0]["summary"]
    assert any(line.startswith("repair: ") for line in report["findings"][0]["details"])


@pytest.mark.parametrize("name", PAIRS)
def test_each_repaired_twin_passes(reports, name):
    report = reports[f"{name}/ok"]
    assert (report["verdict"], report["findings"], report["warnings"]) == ("pass", [], [])
    assert "weights" in passed(report)


@pytest.mark.parametrize("line", CORRECT)
def test_a_correct_script_passes_on_the_checks_that_apply(reports, line):
    report = reports[line]
    assert (report["verdict"], report["findings"], report["warnings"]) == ("pass", [], [])
    assert "weights" in passed(report)
    assert ("replay" in passed(report)) == CORRECT[line], report["checks"]
    assert not [note for note in report["notes"] if "could not be watched" in note]


@pytest.mark.parametrize("line", FAULTY)
def test_a_planted_fault_is_named(reports, line):
    assert kinds(reports[line]) == [FAULTY[line]]


@pytest.mark.parametrize("what", MISMATCHES)
def test_mismatched_collectives_name_both_call_sites(reports, what):
    (finding,) = reports[f"mishaps.py {what}"]["findings"]
    assert f"differ in {what}:" in finding["summary"]
    assert ["mishaps.py:" in site for site in finding["sites"]] == [True, True]


def test_steps_that_find_no_gradient_while_fsdp_accumulates_are_no_fault(reports):
    assert not {"not-reduced", "microbatch-not-reduced"} & set(kinds(reports["idle steps"]))
    assert kinds(reports["idle steps"], "warnings") == []


@pytest.mark.parametrize("name", ["never synced", "synced once"])
def test_steps_with_no_reduction_may_lie_within_one_long_accumulation(reports, name):
    report = reports[name]
    assert (report["verdict"], kinds(report, "warnings")) == ("inconclusive", ["not-reduced"])


def test_ranks_that_take_turns_do_not_mismatch(reports):
    assert reports["mishaps.py takes-turns"]["verdict"] == "pass"


def test_a_collective_on_a_column_fails(reports):
    assert kinds(reports["mishaps.py column"]) == ["collective-layout"]


@pytest.mark.parametrize("key", ["mishaps.py leaves", "asleep"])
def test_a_call_whose_partner_never_comes_is_a_hang(reports, key):
    assert kinds(reports[key]) == ["hang"]
    assert "rank 0 waits in all_reduce" in reports[key]["summary"]


def test_a_script_that_ends_sooner_is_judged_on_its_steps(reports):
    assert (reports["mishaps.py ends"]["verdict"], reports["mishaps.py ends"]["steps"]) == ("pass", 2)


@pytest.mark.parametrize("what", ["raises", "raises-and-waits"])
def test_a_crash_gets_the_scripts_own_traceback(reports, what):
    crash = reports[f"mishaps.py {what}"]["findings"][0]
    assert (crash["kind"], crash["ranks"]) == ("crash", [1])
    assert 'raise KeyError("no such sample")' in crash["details"][0]
    assert "gradients/watch" not in crash["details"][0]


def test_a_rank_that_dies_is_blamed_before_those_that_lose_it(reports):
    assert "exited with status 7" in reports["mishaps.py dies"]["summary"]


def test_a_script_that_never_steps_is_inconclusive(reports):
    assert reports["mishaps.py never-steps"]["verdict"] == "inconclusive"
    assert "never stepped an optimizer" in reports["mishaps.py never-steps"]["summary"]


def test_with_no_check_of_the_gradients_the_verdict_is_inconclusive(reports):
    report = reports["unreadable loss"]
    assert report["verdict"] == "inconclusive"
    assert "Sqrt" in next(check["detail"] for check in report["checks"] if check["name"] == "weights")


def test_an_unreadable_loss_passes_by_its_derivative_alone(reports):
    report = reports["unreadable loss, run again"]
    assert (report["verdict"], passed(report) & {"weights", "replay", "derivative"}) == ("pass", {"derivative"})


@pytest.mark.parametrize(
    ("key", "kind"),
    [("padding foreseen", "sampler-padding"), ("finish foreseen", "uneven-end"), ("last batch foreseen", "uneven-end")],
)
def test_the_end_of_an_epoch_is_foreseen_and_only_warns(reports, key, kind):
    assert (reports[key]["verdict"], kinds(reports[key], "warnings")) == ("pass", [kind])
    assert any("end of the epoch was not reached" in note for note in reports[key]["notes"])


def test_a_script_that_spawns_its_ranks_runs_on_ours(reports):
    assert reports["spawns"]["verdict"] == "pass"
    assert (reports["spawns fewer"]["verdict"], "-n 2" in reports["spawns fewer"]["summary"]) == ("inconclusive", True)


def test_a_script_with_no_process_group_is_inconclusive(reports):
    assert (reports["plain"]["verdict"], "no process group" in reports["plain"]["summary"]) == ("inconclusive", True)


@pytest.mark.parametrize("key", ["loop.py half-squares", "half on three"])
def test_half_a_squared_error_is_no_division_by_the_ranks(reports, key):
    assert reports[key]["verdict"] == "pass"


@pytest.mark.slow
def test_a_model_too_large_for_one_process_is_checked_without_the_replay():
    (report,) = check_all({"large": job("loop.py wide")}, memory=100_000).values()
    assert (report["verdict"], {"weights", "replicas"} <= passed(report)) == ("pass", True)
    assert "too large" in next(check["detail"] for check in report["checks"] if check["name"] == "replay")


def test_one_rank_can_fail_but_not_pass(reports):
    assert reports["one rank"]["verdict"] == "inconclusive"
    assert kinds(reports["one rank, faulty"]) == ["not-divided"]


def test_the_scale_is_exact_on_three_ranks_before_clipping(reports):
    report = reports["three ranks"]
    assert "0.333 of the right one: divided by the 3 ranks twice" in report["summary"]
    assert [each["scale"] for each in report["parameters"]] == pytest.approx([1 / 3] * 10, rel=1e-4)


def test_without_the_replay_a_gather_with_no_gradient_warns(reports):
    assert kinds(reports["no replay"], "warnings") == ["gather-without-gradient"]


def test_another_optimizers_loss_in_a_gradient_warns(reports):
    assert "not-zeroed" in kinds(reports["leak"], "warnings")


def test_a_summed_loss_has_its_scale_in_a_note(reports):
    assert any("every token weighs 0.5" in note for note in reports["loop.py summed clip"]["notes"])


def test_a_mean_of_means_weighs_each_microbatch_by_the_inverse_of_its_tokens(reports):
    weights = [each for each in reports["mean_of_means/bug"]["weights"] if each["step"] == 1]
    mean = sum(each["tokens"] for each in weights) / 4
    assert [(each["ranks"], each["microbatch"]) for each in weights] == [([0], 1), ([0], 2), ([1], 1), ([1], 2)]
    assert [each["weight"] for each in weights] == pytest.approx([mean / each["tokens"] for each in weights], rel=1e-5)


def test_tensor_parallel_ranks_count_their_batch_once(reports):
    first = reports["parallel.py tensor"]["weights"][0]
    assert (first["ranks"], first["tokens"], first["weight"]) == ([0, 1], 4, pytest.approx(1))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("seed", range(1, 6))
def test_correct_scripts_pass_on_every_seed(seed, ranks, tmp_path):
    jobs = {line: job(line, seed=seed, ranks=ranks) for line in CORRECT}
    for name in PAIRS:
        script = tmp_path / f"{name}.py"
        script.write_text((EXAMPLES / name / "ok.py").read_text().replace("manual_seed(0)", f"manual_seed({seed})"))
        if (name, ranks) != ("sync_flag_late", 3):  # It runs out of data.
            jobs[name] = {"script": script, "ranks": ranks}
    assert {key: each["summary"] for key, each in check_all(jobs).items() if each["verdict"] != "pass"} == {}


@pytest.mark.slow
def test_two_dimensional_and_compiled_scripts_pass():
    jobs = {line: job(line, ranks=4) for line in ("parallel.py tensor_and_fsdp", "loop.py fsdp hybrid clip")}
    for report in check_all(jobs | {"compiled": job("loop.py compile")}).values():
        assert report["verdict"] == "pass"
        assert "weights" in passed(report)
