"""Every file that loading or resuming needs is checked, and every other is listed."""

import hashlib
import json
import os
import pickle
import shutil
import time
import zlib

import pytest
import torch
from support.checkpoints import (
    LFS_POINTER,
    SAMPLES,
    blamed,
    copy_of,
    cut,
    edited_json,
    flip,
    kinds,
    overwrite,
    read_tensors,
    trainer_step,
    truth,
    write_tensors,
)

from rankproof.checkpoints import limits
from rankproof.checkpoints.api import audit, diff, export, merge, seal

UNUSABLE = SAMPLES / "unusable"
WEIGHTS = {"linear.weight": ("F32", [2, 2], bytes(range(16)))}


@pytest.fixture
def step(tmp_path):
    return trainer_step(tmp_path / "checkpoint-3")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("zero3_not_gathered", "empty", "21 of 21 tensors are empty"),
        ("empty_adapter", "empty", "adapter_model.safetensors holds no tensors"),
        ("middle_layer_lost", "missing", "no tensor of the layer model.layers.1"),
        ("trainer_optimizer_cut", "truncated", "optimizer.pt"),
    ],
)
def test_a_folder_of_no_use_fails_with_its_cause_and_is_not_sealed(name, kind, words, tmp_path):
    folder = shutil.copytree(UNUSABLE / name, tmp_path / name)
    (found,) = audit(folder).findings
    assert found.kind == kind and words in found.summary
    assert (seal(folder).exit_status, (folder / "rankproof.seal.json").exists()) == (1, False)


def test_tensors_one_level_down_are_merged(tmp_path):
    assert merge(UNUSABLE / "nested_state_dict", tmp_path / "out").verdict == "pass"
    saved = torch.load(UNUSABLE / "nested_state_dict" / "pytorch_model.bin")
    tensors = {
        f"{key}.{name}": own for key, inner in saved.items() if isinstance(inner, dict) for name, own in inner.items()
    }
    merged = {name: content for name, (*_, content) in read_tensors(tmp_path / "out").items()}
    assert merged == {name: tensor.numpy().tobytes() for name, tensor in tensors.items()} != {}


def test_the_weights_can_be_merged_out_of_a_step_whose_optimizer_is_cut(tmp_path):
    assert merge(UNUSABLE / "trainer_optimizer_cut", tmp_path / "out").verdict == "pass"
    assert merge(UNUSABLE / "zero3_not_gathered", tmp_path / "none").verdict == "fail"


def test_a_whole_step_passes_strictly_with_every_file_read(step):
    report = audit(step, strict=True)
    assert (report.verdict, report.unread, report.files) == ("pass", (), 8)


DAMAGES = {
    "cut": cut,
    "emptied": lambda path: cut(path, 0),
    "cut to two bytes": lambda path: os.truncate(path, 2),
    "zeroed": lambda path: overwrite(path, 0, bytes(path.stat().st_size)),
    "garbled at its start": lambda path: overwrite(path, 0, b"<html>"),
    "not fetched": lambda path: path.write_bytes(LFS_POINTER),
    "a dead link": lambda path: (path.unlink(), path.symlink_to("gone")),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "file", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "config.json", "training_args.bin"]
)
def test_damage_to_any_file_that_a_resume_needs_fails_and_names_it(file, damage, step):
    DAMAGES[damage](step / file)
    assert [file for _, file in blamed(audit(step))] == [file]


@pytest.mark.parametrize("name", ["optimizer.bin", "random_states_0.pkl", "ema", "state/extra.data"])
def test_a_torch_file_is_known_by_its_content_and_has_its_crcs_checked(name, step):
    (step / name).parent.mkdir(exist_ok=True)
    shutil.copy(step / "optimizer.pt", step / name)
    flip(step / name, 3000)
    assert blamed(audit(step)) == [("bit-flip", name)]


def test_accelerates_second_model_is_needed_and_another_copy_of_the_first_is_not(step):
    for name in ("model_1.safetensors", "model.fp16.safetensors"):
        write_tensors(step / name, WEIGHTS)
        cut(step / name, 0.9)
    (step / "pytorch_model.bin").write_bytes(LFS_POINTER)
    report = audit(step)
    assert blamed(report) == [("truncated", "model_1.safetensors")]
    assert [found.file for found in report.warnings] == ["model.fp16.safetensors"]
    assert report.unread == ("model.fp16.safetensors", "pytorch_model.bin")


def test_files_of_no_known_form_are_listed_and_raise_no_alarm(step):
    (step / "runs").mkdir()
    others = {
        "README.md": b"# A model",
        "train.bin": os.urandom(99),
        "model.ckpt": b"a TensorFlow table",
        "runs/events.out.tfevents.1": b"",
        "unfetched.pt": LFS_POINTER,
        "scaler.pkl": zlib.compress(b"as joblib writes it"),
    }
    for name, content in (others | {"log.json": b'{"loss": 1}\n{"loss": NaN}\n', ".DS_Store": b""}).items():
        (step / name).write_bytes(content)
    (step / "best").symlink_to(".")
    report = audit(step, strict=True)
    assert (report.verdict, set(report.unread)) == ("pass", {*others, "best"})
    assert any(note.startswith("not read: README.md") for note in report.notes)


def test_json_that_no_loader_parses_only_warns_and_a_plain_pickle_must_be_whole(step):
    (step / "results.json").write_text('{"loss": ')
    (step / "data_position.pkl").write_bytes(pickle.dumps(list(range(99))))
    assert (audit(step).verdict, [found.file for found in audit(step).warnings]) == ("pass", ["results.json"])
    cut(step / "data_position.pkl")
    assert blamed(audit(step)) == [("truncated", "data_position.pkl")]


def test_strict_makes_a_nan_in_the_optimizer_fail_and_lets_a_best_score_be_infinite(step):
    state = torch.load(step / "optimizer.pt") | {"best": torch.tensor(float("inf"))}
    torch.save(state, step / "optimizer.pt")
    assert audit(step, strict=True).verdict == "pass"
    state["state"][1]["exp_avg"][5] = float("nan")
    torch.save(state, step / "optimizer.pt")
    (found,) = audit(step, strict=True).findings
    assert (found.kind, found.tensor, audit(step).verdict) == ("non-finite", "optimizer.pt/state.1.exp_avg", "pass")


def test_an_optimizer_from_another_step_warns_unless_a_scaler_may_have_skipped(step):
    step = step.rename(step.with_name("checkpoint-6"))
    with edited_json(step / "trainer_state.json") as state:
        state["global_step"] = 6
    assert blamed(audit(step, strict=True)) == [("stale", "optimizer.pt")]
    torch.save({"scale": 1024.0}, step / "scaler.pt")
    assert audit(step, strict=True).verdict == "pass"


def test_a_trainers_state_without_its_weights_fails_and_state_without_values_is_no_pass(step, tmp_path):
    (step / "model.safetensors").unlink()
    assert blamed(audit(step)) == [("missing", "config.json")]
    torch.save({"buffer": torch.zeros(0, 3)}, tmp_path / "hollow.pt")
    assert audit(step / "scheduler.pt").verdict == audit(tmp_path / "hollow.pt").verdict == "inconclusive"


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "pipeline"
    for part in ("unet", "text_encoder", "text_encoder_2", "text_encoder_3"):
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text("{}")
        write_tensors(folder / part / "model.safetensors", WEIGHTS)
    (folder / "scheduler").mkdir()
    (folder / "scheduler" / "scheduler_config.json").write_text('{"steps": 9}')
    parts = {path.name: ["diffusers", "Model"] for path in folder.iterdir()}
    (folder / "model_index.json").write_text(json.dumps(parts | {"safety_checker": [None, None]}))
    return folder


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda folder: None, []),
        (lambda folder: cut(folder / "unet/model.safetensors", 0.9), [("truncated", "unet/model.safetensors")]),
        (lambda folder: (folder / "unet/model.safetensors").unlink(), [("missing", "unet")]),
        (lambda folder: (folder / "unet/config.json").unlink(), [("missing", "unet/config.json")]),
        (lambda folder: shutil.rmtree(folder / "scheduler"), [("missing", "scheduler")]),
        (lambda folder: cut(folder / "model_index.json"), [("metadata", "model_index.json")]),
        (
            lambda folder: cut(folder / "scheduler/scheduler_config.json"),
            [("metadata", "scheduler/scheduler_config.json")],
        ),
        (
            lambda folder: (folder / "unet/model.safetensors").write_bytes(LFS_POINTER),
            [("lfs-pointer", "unet/model.safetensors")],
        ),
    ],
)
def test_each_part_of_a_pipeline_is_checked(damage, expected, pipeline):
    damage(pipeline)
    report = audit(pipeline, strict=True)
    assert (blamed(report), report.verdict) == (expected, "fail" if expected else "pass")


def test_a_sentence_transformer_needs_the_modules_that_it_declares(step):
    paths = {"Transformer": "", "Dense": "1_Dense", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
    (step / "modules.json").write_text(json.dumps(modules))
    assert blamed(audit(step)) == [("missing", "1_Dense")]
    (step / "1_Dense").mkdir()
    write_tensors(step / "1_Dense" / "model.safetensors", WEIGHTS)
    assert audit(step).verdict == "pass"


def test_a_subfolder_of_shards_is_audited_and_one_that_nobody_fetched_is_listed(step):
    copy_of("dcp_even", step).rename(step / "optimizer_0")
    (step / "original").mkdir()
    (step / "original" / "consolidated.00.pth").write_bytes(LFS_POINTER)
    assert (audit(step).verdict, audit(step).unread) == ("pass", ("original/consolidated.00.pth",))
    (step / "optimizer_0" / "__1_0.distcp").unlink()
    assert blamed(audit(step)) == [("missing", "optimizer_0/__1_0.distcp")]


@pytest.mark.parametrize("file", ["README.md", "trainer_state.json", "unet/config.json", "unet/model.safetensors"])
def test_a_seal_covers_every_file_but_logs(file, pipeline):
    trainer_step(pipeline)
    for name in ("README.md", "train.log"):
        (pipeline / name).write_text("first")
    assert seal(pipeline).verdict == "pass"
    (pipeline / "train.log").write_text("first and second")
    assert (audit(pipeline).verdict, audit(pipeline).sealed) == ("pass", True)
    path = pipeline / file
    path.write_bytes(path.read_bytes() + b" " if file.endswith(".json") else path.read_bytes()[:-1] + b"!")
    assert [file for _, file in blamed(audit(pipeline))] == [file]
    path.unlink()
    assert ("missing", file) in blamed(audit(pipeline))


def test_an_added_config_breaks_a_seal_unless_that_is_one_of_shards_alone(tmp_path):
    new, old = copy_of("hf_sharded", tmp_path / "new"), copy_of("hf_sharded", tmp_path / "old")
    seal(new)
    shutil.copy(SAMPLES / "hf_sharded.seal-1.json", old / "rankproof.seal.json")
    for folder in (new, old):
        (folder / "adapter_config.json").write_text("{}")
    assert blamed(audit(new)) == [("added", "adapter_config.json")]
    assert audit(old, strict=True).verdict == "pass"
    assert any(note.startswith("the seal does not cover adapter_config.json") for note in audit(old).notes)


def test_a_folder_with_too_many_other_files_is_audited_but_not_sealed(step, monkeypatch):
    monkeypatch.setattr(limits, "OTHER_FILES", 8)
    (step / "images").mkdir()
    for number in range(9):
        (step / f"{number}.txt").touch()
        (step / "images" / f"{number}.png").touch()
    assert audit(step).verdict == "pass" and any(note.endswith("files in ., images") for note in audit(step).notes)
    assert seal(step).verdict == "inconclusive"
    cut(step / "optimizer.pt")
    assert blamed(audit(step)) == [("truncated", "optimizer.pt")]


def hub_hash(path):
    content = path.read_bytes()
    if path.suffix == ".json":
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return hashlib.sha256(content).hexdigest()


def as_cached(folder):
    """As huggingface_hub lays a download out in its cache."""
    snapshot, blobs = folder.parent / "snapshots" / "abc", folder.parent / "blobs"
    blobs.mkdir()
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        link = snapshot / path.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(path.rename(blobs / hub_hash(path)), link.parent))
    return snapshot


def as_local_download(folder):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        record = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{'a' * 40}\n{hub_hash(path)}\n{time.time()}\n")
    return folder


@pytest.mark.parametrize("download", [as_cached, as_local_download])
def test_the_hashes_of_a_download_show_a_flipped_bit_and_an_edited_config_only_warns(download, pipeline):
    folder = download(pipeline)
    report = audit(folder, strict=True)
    assert report.verdict == "pass" and not any("cannot show" in note for note in report.notes)
    (folder / "scheduler/scheduler_config.json").write_text('{"edited": true}')
    assert (audit(folder).verdict, [found.kind for found in audit(folder).warnings]) == ("pass", ["changed"])
    weights = folder / "unet/model.safetensors"
    flip(weights, weights.stat().st_size - 9)
    assert ("changed", "unet/model.safetensors") in blamed(audit(folder))
    assert kinds(audit(weights)) == {"changed"}


def test_a_model_that_was_saved_over_its_download_only_warns(step):
    as_local_download(step)
    flip(step / "model.safetensors", 20_000)
    for name in ("model.safetensors", "config.json"):
        os.utime(step / name, (time.time() + 60,) * 2)
    assert blamed(audit(step)) == [("changed", "model.safetensors")]  # Any copy may have such times.
    with edited_json(step / "config.json") as config:
        config["transformers_version"] = "9"
    os.utime(step / "config.json", (time.time() + 60,) * 2)
    assert (audit(step).verdict, [found.file for found in audit(step).warnings]) == (
        "pass",
        ["config.json", "model.safetensors"],
    )


@pytest.mark.parametrize(("writer", "verdict"), [("pt", "pass"), ("mlx", "fail")])
def test_a_leftover_shard_fails_where_mlx_lm_would_read_it(writer, verdict, tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    for path in folder.glob("*.safetensors"):
        write_tensors(path, read_tensors(path), {"format": writer})
    assert audit(folder, strict=True).verdict == "pass"
    write_tensors(folder / "model-00005-of-00006.safetensors", truth("hf_sharded"), {"format": writer})
    report = audit(folder)
    assert (report.verdict, [found.kind for found in (*report.findings, *report.warnings)]) == (verdict, ["leftover"])


def test_diff_compares_every_set_of_weights_and_export_says_which_it_left(pipeline, step, tmp_path):
    write_tensors(step / "model_1.safetensors", WEIGHTS)
    for folder, file, name in ((pipeline, "unet/model.safetensors", "unet"), (step, *["model_1.safetensors"] * 2)):
        other = shutil.copytree(folder, tmp_path / f"{folder.name}, changed")
        assert diff(folder, other).verdict == "pass"
        flip(other / file, (other / file).stat().st_size - 2)
        assert [found.tensor for found in diff(folder, other).findings] == [f"{name}/linear.weight"]
    assert "model_1.safetensors: further weights" in export(step, tmp_path / "out").warnings[0].summary


@pytest.mark.parametrize("prefix", ["base_model.model.", "model_state_dict."])
def test_a_model_under_a_key_warns_beside_its_config(prefix, step):
    weights = step / "model.safetensors"
    write_tensors(weights, {prefix + name: tensor for name, tensor in read_tensors(weights).items()})
    assert kinds(audit(step, strict=True)) == {"prefix"}


def test_a_variant_by_itself_is_held_against_the_config(tmp_path):
    folder = shutil.copytree(UNUSABLE / "middle_layer_lost", tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert kinds(audit(folder)) == {"missing"}


def test_an_adapter_needs_its_weights_and_its_config(step):
    (step / "config.json").unlink()
    (step / "model.safetensors").rename(step / "adapter_model.safetensors")
    assert blamed(audit(step, strict=True)) == [("missing", "adapter_config.json")]
    (step / "adapter_model.safetensors").unlink()
    assert (audit(step).verdict, audit(step, strict=True).verdict) == ("pass", "fail")
    (step / "adapter_config.json").write_text("{}")
    assert blamed(audit(step)) == [("missing", "adapter_config.json")]


def test_a_downloaded_file_that_is_gone_warns_and_a_config_must_be_an_object(step):
    (as_local_download(step) / "generation_config.json").unlink()
    assert blamed(audit(step, strict=True)) == [("missing", "generation_config.json")]
    (step / "config.json").write_text("null")
    assert blamed(audit(step)) == [("metadata", "config.json")]


def test_a_state_pickle_that_does_not_parse_warns_unless_joblib_wrote_it(step):
    for name, start in (("optimizer.pkl", b"Adam"), ("scaler.pkl", b"joblib.numpy_pickle")):
        (step / name).write_bytes(pickle.dumps([start, *range(2000)]))
        overwrite(step / name, 100, bytes(3000))
    assert [found.file for found in audit(step).warnings] == ["optimizer.pkl"]


def test_an_infinite_number_that_is_excused_is_named(tmp_path):
    torch.save({"weight": torch.ones(2), "best_loss": torch.tensor(float("inf"))}, tmp_path / "model.pt")
    report = audit(tmp_path, strict=True)
    assert report.verdict == "pass" and any(note.startswith("best_loss: one infinite") for note in report.notes)


def test_diff_names_the_files_of_tensors_that_it_leaves_out(step):
    (step / "vision").mkdir()
    write_tensors(step / "vision" / "model.safetensors", WEIGHTS)
    note, _ = (note for note in diff(step, step).notes if "by their own paths" in note)
    assert note.startswith("A: ") and "optimizer.pt" in note and "model.safetensors" not in note
    for name in ("optimizer.pt", "rng_state.pth", "scheduler.pt", "training_args.bin"):
        (step / name).unlink()
    assert diff(step, step).notes[-1].endswith("the tensors in vision")


def test_a_config_or_a_vocabulary_that_its_companion_calls_for_warns(step):
    (step / "merges.txt").write_text("a b")
    for kind, expected in (("ByT5Tokenizer", []), ("LlamaTokenizer", [("missing", "tokenizer.json")])):
        (step / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
        assert blamed(audit(step, strict=True)) == expected
    (step / "tokenizer.model").write_text("pieces")
    (step / "config.json").unlink()
    assert blamed(audit(step, strict=True)) == [("missing", "config.json")]


@pytest.mark.parametrize(
    ("zeros", "warned"), [(1000, []), (1024, []), (2048, []), (1152, []), (1500, ["b"]), (2600, ["a"])]
)
def test_zeros_to_the_end_warn_only_if_they_begin_within_a_row(zeros, warned, tmp_path):
    write_tensors(file := tmp_path / "model.safetensors", dict.fromkeys("abc", ("F32", [16, 16], b"\1" * 1024)))
    overwrite(file, file.stat().st_size - zeros, bytes(zeros))
    assert [found.tensor for found in audit(file).warnings if found.kind == "unfinished"] == warned
