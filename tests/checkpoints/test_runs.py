"""A run's folder: a line for each step, each held against its siblings, and the newest to resume from."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import blamed, copy_of, cut, trainer_step, write_shard
from support.command import rankproof

from rankproof import UsageError
from rankproof.checkpoints import auditing, naming
from rankproof.checkpoints.api import audit, export, seal

STATE = {"model": {"a.weight": torch.ones(3, 2), "b.weight": torch.ones(4)}}


@pytest.fixture
def run(tmp_path):
    for step in (90, 100, 1000):
        trainer_step(tmp_path / "run" / f"checkpoint-{step}", step)
    return tmp_path / "run"


def verdicts(report):
    return [(row.step, row.verdict) for row in report.checkpoints]


def latest(*paths, **options):
    found = audit(*paths, latest_good=True, **options).latest_good
    return found and os.path.basename(found)


def test_each_step_has_a_line_in_numeric_order(run):
    (run / "best").symlink_to("checkpoint-90")
    (run / "samples-100").mkdir()
    report = audit(run, strict=True)
    assert verdicts(report) == [(90, "pass"), (100, "pass"), (1000, "pass")]
    assert (report.verdict, report.latest_good) == ("pass", str(run / "checkpoint-1000"))


IN_ORDER_OF_SAVING = (
    "config.json generation_config.json model.safetensors training_args.bin optimizer.pt scheduler.pt rng_state.pth "
    "trainer_state.json"
).split()


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("dying_at", range(len(IN_ORDER_OF_SAVING)))
def test_a_save_that_dies_at_any_file_is_passed_over(dying_at, is_cut, run):
    newest = run / "checkpoint-1000"
    for name in IN_ORDER_OF_SAVING[dying_at + is_cut :]:
        (newest / name).unlink()
    if is_cut:
        cut(newest / IN_ORDER_OF_SAVING[dying_at])
    report = audit(run)
    assert verdicts(report) == [(90, "pass"), (100, "pass"), (1000, "fail")]
    assert all(file.startswith("checkpoint-1000") for _, file in blamed(report))
    assert latest(run) == "checkpoint-100"


def test_two_saves_in_a_row_without_an_optimizer_are_both_unfinished(run):
    for step in (100, 1000):
        (run / f"checkpoint-{step}" / "optimizer.pt").unlink()
    assert latest(run) == "checkpoint-90"


def test_a_first_save_that_lacks_only_its_trainer_state_is_not_resumed_from(tmp_path):
    (trainer_step(tmp_path / "checkpoint-3") / "trainer_state.json").unlink()
    report = audit(tmp_path, latest_good=True)
    assert (report.exit_status, report.latest_good, report.findings[0].kind) == (1, None, "unfinished")


def test_what_is_added_to_older_steps_afterwards_is_not_demanded_of_the_newest(run):
    for step in (90, 100):
        (run / f"checkpoint-{step}" / "eval_results.json").write_text("{}")
        shutil.copy(run / "checkpoint-90" / "model.safetensors", run / f"checkpoint-{step}" / "model.fp16.safetensors")
    (run / "checkpoint-100" / "stray.txt").touch()
    assert audit(run).verdict == "pass"
    for step in (90, 100):
        (run / f"checkpoint-{step}" / "_SUCCESS").touch()
    assert blamed(audit(run)) == [("unfinished", "checkpoint-1000/_SUCCESS")]


def test_latest_good_reads_no_values_of_older_steps_and_strictly_skips_a_nan(run, monkeypatch):
    state = torch.load(run / "checkpoint-1000" / "optimizer.pt")
    state["state"][0]["exp_avg"][0] = float("nan")
    torch.save(state, run / "checkpoint-1000" / "optimizer.pt")
    scanned, scan = [], auditing.scan

    def noting_scan(checkpoint, *more):
        scanned.append(checkpoint.folder.path.name)
        return scan(checkpoint, *more)

    monkeypatch.setattr(auditing, "scan", noting_scan)
    assert latest(run) == "checkpoint-1000"
    assert latest(run, strict=True) == "checkpoint-100"
    assert scanned == ["checkpoint-1000", "checkpoint-1000", "checkpoint-100"]


@pytest.mark.parametrize(
    "pattern",
    [
        "step_{}",
        "iter_{:07}",
        "{}",
        "model-{}",
        "epoch=0-step={}.ckpt",
        "ckpt_{}.pt",
        "model_{:06}.pt",
        "ep1-ba{}-rank0.pt",
    ],
)
def test_steps_are_found_under_the_names_that_trainers_give_them(pattern, tmp_path):
    for step, state in ((20, STATE), (100, STATE), (300, {"model": {"a.weight": torch.ones(3, 2)}})):
        path = tmp_path / pattern.format(step)
        if not path.suffix:
            path.mkdir()
        torch.save(state, path if path.suffix else path / "state.pt")
    report = audit(tmp_path)
    assert verdicts(report) == [(20, "pass"), (100, "pass"), (300, "fail")]
    assert "lacks 1 of the tensors" in report.findings[0].summary
    assert latest(tmp_path) == pattern.format(100)


def test_the_files_of_one_number_are_one_step(tmp_path):
    for name in ("model_100.pt", "optim_100_rank0.pt", "optim_100_rank1.pt", "model_200.pt", "optim_200_rank0.pt"):
        torch.save(STATE, tmp_path / name)
    assert verdicts(audit(tmp_path)) == [(100, "pass"), (200, "fail")]
    assert blamed(audit(tmp_path)) == [("unfinished", "optim_200_rank1.pt")]
    assert latest(tmp_path) == "model_100.pt"


def test_fewer_ranks_files_are_unfinished_unless_they_hold_as_much(tmp_path):
    def save(step, ranks, length):
        (tmp_path / f"step_{step}").mkdir()
        for rank in range(ranks):
            torch.save({"part": torch.ones(length)}, tmp_path / f"step_{step}" / f"rank_{rank}.pt")

    save(1, 4, 10_000)
    save(2, 2, 20_000)
    assert audit(tmp_path).verdict == "pass"
    save(3, 1, 20_000)
    assert blamed(audit(tmp_path)) == [("unfinished", "step_3/rank_1.pt")]


def test_a_sibling_shows_the_lost_last_rank_of_a_format_without_shapes(tmp_path):
    for step, ranks in ((1, 3), (2, 2)):
        (tmp_path / f"step-{step}").mkdir()
        for rank in range(ranks):
            write_shard(tmp_path / f"step-{step}", rank + 1, {"w": ((2 * rank,), np.ones(2))})
    assert audit(tmp_path / "step-2").verdict == "pass"
    assert verdicts(audit(tmp_path)) == [(1, "pass"), (2, "fail")]


@pytest.mark.parametrize("name", ["tmp-checkpoint-2000", "checkpoint-2000.tmp"])
def test_a_save_under_its_temporary_name_is_unfinished(name, run):
    trainer_step(run / name, 2000)
    assert (verdicts(audit(run))[-1], latest(run)) == ((2000, "fail"), "checkpoint-1000")


def test_a_final_model_beside_the_steps_has_a_line_and_a_seal_of_its_own(run):
    trainer_step(run)
    assert seal(run).verdict == "pass"
    shutil.rmtree(run / "checkpoint-90")
    assert (verdicts(audit(run)), audit(run).sealed) == ([(100, "pass"), (1000, "pass"), (None, "pass")], True)
    cut(run / "model.safetensors")
    assert (blamed(audit(run)), latest(run)) == ([("truncated", "model.safetensors")], "checkpoint-1000")


def test_a_trainers_deepspeed_step_is_no_run_and_deepspeeds_own_folder_is_one(tmp_path):
    assert audit(copy_of("ds_zero2", tmp_path).rename(tmp_path / "checkpoint-1")).checkpoints == ()
    folder = copy_of("ds_zero2_tied", tmp_path)
    *_, older, newer = sorted(folder.glob("global_step*"))
    next(newer.glob("*rank_1_*optim*")).unlink()
    assert [verdict for _, verdict in verdicts(audit(folder))] == ["pass", "fail"]
    assert latest(folder) == older.name


def test_several_paths_are_each_audited_and_can_be_the_steps_to_choose_from(run, tmp_path):
    other = copy_of("dcp_even", tmp_path)
    (run / "checkpoint-1000" / "optimizer.pt").unlink()
    assert latest(*sorted(run.iterdir())) == "checkpoint-100"
    cut(other / "__0_0.distcp")
    report = audit(other, run / "checkpoint-90")
    assert [row.verdict for row in report.checkpoints] == ["fail", "pass"]
    assert blamed(report) == [("truncated", str(other / "__0_0.distcp"))]
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="holds no checkpoint"):
        audit(tmp_path / "empty", latest_good=True)


def test_the_command_prints_only_the_path_or_nothing(run):
    folder = run.rename(run.with_name("a run's $folder"))
    cut(folder / "checkpoint-1000" / "optimizer.pt")
    result = rankproof("audit", folder, "--latest-good")
    assert (result.status, result.stdout) == (0, f"{folder}/checkpoint-100\n")
    assert "optimizer.pt holds a zip that does not end" in result.stderr
    assert rankproof("audit", folder, "--latest-good", "--json", "-", with_json=False).status == 2
    for step in (90, 100):
        shutil.rmtree(folder / f"checkpoint-{step}")
    result = rankproof("audit", folder, "--latest-good")
    assert (result.status, result.stdout, result.report["latest_good"]) == (1, "", None)


@given(st.lists(st.text("ar0129_-.", max_size=5).map("rank{}".format) | st.text(max_size=6), unique=True))
def test_every_name_is_in_exactly_one_series(names):
    assert sorted(name for series in naming.find_series(names) for name in series.names) == sorted(names)


def test_other_series_and_copies_of_the_best_step_neither_win_nor_are_demanded(run, tmp_path):
    for step in (90, 100, 1000, 2000):
        torch.save(STATE, run / f"ema_step{step}.pt")
    report = audit(run, latest_good=True)
    assert report.latest_good == str(run / "checkpoint-1000") and "ema_step90.pt" in report.notes[-1]
    for name in ("epoch_1.pt", "best_epoch_1.pt", "epoch_2.pt"):
        torch.save(STATE, tmp_path / name)
    assert (audit(tmp_path).verdict, latest(tmp_path)) == ("pass", "epoch_2.pt")


def test_a_runs_own_folder_needs_no_weights_but_its_files_must_be_whole(run):
    for name in ("training_args.bin", "config.json"):
        shutil.copy(run / "checkpoint-90" / name, run)
    assert (audit(run, strict=True).verdict, len(audit(run).checkpoints)) == ("pass", 3)
    with pytest.raises(UsageError, match="seal each"):
        seal(run)
    cut(run / "config.json")
    assert blamed(audit(run)) == [("metadata", "config.json")]


def test_a_step_needs_weights_and_every_head_that_its_siblings_have(run, tmp_path):
    for step in (90, 100):
        torch.save(STATE, run / f"checkpoint-{step}" / "retrieval_head.pt")
    assert blamed(audit(run)) == [("unfinished", "checkpoint-1000/retrieval_head.pt")]
    only = trainer_step(tmp_path / "other" / "checkpoint-3")
    for name in ("model.safetensors", "config.json"):
        (only / name).unlink()
    assert latest(only.parent) is None


@pytest.mark.parametrize(
    "names",
    [("epoch_0_step_1000", "epoch_1_step_500"), ("step_500", "step_2k"), ("a/checkpoints/ep1", "a/checkpoints/ep2")],
)
def test_the_newest_step_is_found_however_steps_are_counted_and_further_down(names, tmp_path):
    for name in names:
        (tmp_path / name).mkdir(parents=True)
        torch.save(STATE, tmp_path / name / "state.pt")
    assert audit(tmp_path, latest_good=True).latest_good == str(tmp_path / names[1])


def test_several_runs_and_an_empty_path_are_refused_and_a_reruns_files_are_a_series_of_their_own(tmp_path):
    for run in ("version_0", "version_1"):
        (tmp_path / run / "checkpoints").mkdir(parents=True)
        for name in ("epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt", "epoch=1-step=4-v1.ckpt"):
            torch.save(STATE, tmp_path / run / "checkpoints" / name)
    assert audit(tmp_path / "version_0" / "checkpoints", strict=True).verdict == "pass"
    for path, words in ((tmp_path, "several runs"), ("", "path is empty")):
        with pytest.raises(UsageError, match=words):
            audit(path, latest_good=True)


def test_an_export_or_a_tokenizer_in_one_old_step_is_not_demanded_of_the_next(run):
    assert export(run / "checkpoint-100", run / "checkpoint-100" / "hf").verdict == "pass"
    (run / "checkpoint-100" / "tokenizer_config.json").write_text("{}")
    assert (audit(run).verdict, latest(run)) == ("pass", "checkpoint-1000")
    (run / "checkpoint-90" / "tokenizer_config.json").write_text("{}")
    assert blamed(audit(run)) == [("unfinished", "checkpoint-1000/tokenizer_config.json")]


@pytest.mark.parametrize(("first", "kept", "lost"), [(0, 1, 0), (1, 0, 1)])
def test_a_files_own_number_is_not_taken_for_its_steps(first, kept, lost, tmp_path):
    for step, numbers in ((first, (0, 1)), (first + 1, (kept,))):
        (folder := tmp_path / f"checkpoint_{step}").mkdir()
        for name in ("pytorch_model.bin", *(f"custom_checkpoint_{number}.pkl" for number in numbers)):
            torch.save(STATE, folder / name)
    assert blamed(audit(tmp_path)) == [("unfinished", f"checkpoint_{first + 1}/custom_checkpoint_{lost}.pkl")]


@pytest.mark.parametrize("names", [("resnet18.pt", "resnet50.pt"), ("model_fp16.pt", "model_fp32.pt")])
def test_models_whose_names_end_in_a_number_are_no_steps(names, tmp_path):
    for name in names:
        torch.save({name: torch.ones(2)}, tmp_path / name)
    report = audit(tmp_path)
    assert (report.verdict, report.checkpoints) == ("pass", ())


def test_a_lost_tensor_is_named_as_the_sibling_has_it(tmp_path):
    torch.save(STATE, tmp_path / "ckpt_10.pt")
    torch.save({"model": {"a.weight": torch.ones(3, 2)}}, tmp_path / "ckpt_20.pt")
    assert audit(tmp_path).findings[0].summary.endswith("has: ckpt_10.pt/model.b.weight")


@pytest.mark.parametrize(
    "names",
    [
        ("model_2026-11-30.pt", "model_2026-12-01.pt", "model_2026-12-02.pt"),
        ("model_20261130-235000.pt", "model_20261201-001000.pt", "model_20261201-003000.pt"),
        ("step_750.pt", "step_1k.pt", "step_1.5k.pt"),
        ("ppo2_900_steps.pt", "ppo2_1000_steps.pt"),
        ("loss_0.93_9.pt", "loss_0.41_10.pt"),
        ("weights.09-0.93.pt", "weights.10-0.41.pt"),
        ("best.pt", "last.pt"),
        ("model_acc91_500.pt", "model_acc89_1000.pt"),
        ("run_12-31-2025_500.pt", "run_01-01-2026_1000.pt"),
        ("epoch_0_step_500.pt", "epoch_1_step_500.pt"),
    ],
)
def test_the_number_that_counts_is_told_from_dates_and_scores(names, tmp_path):
    for name in names:
        torch.save(STATE, tmp_path / name)
    assert latest(tmp_path) == names[-1]
    cut(tmp_path / names[-1])
    assert latest(tmp_path) == (None if "last.pt" in names else names[-2])


@pytest.mark.parametrize(
    ("stored", "newest"),
    [
        ({"last.ckpt": 20}, "last.ckpt"),
        ({"last.ckpt": 4}, "epoch=0.ckpt"),
        ({"last.ckpt": 2, "last-v1.ckpt": 9}, "last-v1.ckpt"),
        ({"last.ckpt": None}, "epoch=0.ckpt"),
    ],
)
def test_a_save_named_last_is_resumed_from_if_its_stored_step_is_ahead(stored, newest, tmp_path):
    for name, step in ({"epoch=0.ckpt": 4} | stored).items():
        torch.save(STATE | {"global_step": step}, tmp_path / name)
    report = audit(tmp_path, latest_good=True)
    assert report.latest_good == audit(tmp_path).latest_good == str(tmp_path / newest)
    assert newest == "last.ckpt" or report.notes[-1].endswith("last.ckpt")


def test_a_step_that_is_a_copy_of_an_older_one_is_strictly_passed_over(run):
    shutil.copytree(run / "checkpoint-90", run / "checkpoint-2000")
    assert [found.kind for found in audit(run).warnings] == ["stale"]
    assert latest(run, strict=True) == "checkpoint-1000"


@pytest.mark.parametrize("pattern", ["pp_{}_model.pt", "layer_0{}-model_states.pt", "llama-{}7b.pt"])
def test_the_numbered_parts_of_one_checkpoint_are_no_run(pattern, tmp_path):
    for part in range(3):
        torch.save(STATE, tmp_path / pattern.format(part))
    assert latest(tmp_path) == tmp_path.name
    cut(tmp_path / pattern.format(0))
    assert latest(tmp_path) is None


def test_two_models_of_one_step_stand_or_fall_together(tmp_path):
    for name in ("model_0_100.pt", "model_1_100.pt", "model_0_200.pt", "model_1_200.pt"):
        torch.save(STATE, tmp_path / name)
    cut(tmp_path / "model_0_200.pt")
    assert latest(tmp_path).endswith("_100.pt")


@pytest.mark.parametrize(
    ("numbered", "last"),
    [
        (["epoch_50.pt"], "last.pt"),
        (["step_50.pt"], "ema_latest.pt"),
        (["step_50.pt"], "optimizer_latest.pt"),
        (["model_step_50.pt", "optimizer_step_50.pt"], "model_latest.pt"),
    ],
)
def test_a_last_save_that_may_be_older_or_only_a_part_is_not_resumed_from(numbered, last, tmp_path):
    for name in numbered:
        torch.save(STATE, tmp_path / name)
    torch.save(STATE | {"step": 100}, tmp_path / last)
    assert (audit(tmp_path).verdict, latest(tmp_path)) == ("pass", numbered[0])


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_last_save_that_is_cut_short_is_told_of(share, tmp_path):
    for name in ("last.ckpt", "last-v1.ckpt"):
        torch.save(STATE | {"global_step": 2}, tmp_path / name)
    cut(tmp_path / "last-v1.ckpt", share)
    report = audit(tmp_path, latest_good=True)
    assert report.summary.endswith("last.ckpt, and not from the newer last-v1.ckpt") and report.warnings


def test_the_stages_of_a_step_are_no_steps(tmp_path):
    for stage in range(2):
        (folder := tmp_path / "iter_0000100" / f"mp_rank_00_00{stage}").mkdir(parents=True)
        torch.save(STATE, folder / "model_optim_rng.pt")
    assert latest(tmp_path / "iter_0000100") == latest(tmp_path) == "iter_0000100"
