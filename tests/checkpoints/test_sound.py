import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from support.checkpoints import (
    LFS_POINTER,
    SAMPLES,
    SOUND,
    copy_of,
    edited_json,
    kinds,
    read_tensors,
    sample,
    truth,
    write_shard,
    write_tensors,
)

import rankproof
from rankproof.checkpoints.api import audit, merge


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_passes_and_merges_to_its_truth(name, tmp_path):
    report = merge(sample(name), tmp_path / "out.safetensors")
    assert (report.verdict, report.findings, report.warnings) == ("pass", (), ())
    assert read_tensors(tmp_path / "out.safetensors") == truth(name)
    other_ranks_copies = 3 if name == "ranks_dtensor" else 0
    assert report.counts == rankproof.Counts(passed=len(truth(name)) + other_ranks_copies)
    assert any(note.startswith("without a seal") for note in report.notes)
    with safe_open(tmp_path / "out.safetensors", "numpy") as merged:
        assert set(merged.keys()) == set(truth(name))


def test_shards_left_by_a_save_from_more_ranks_are_named():
    report = rankproof.audit(SAMPLES / "broken" / "dcp_hf_resaved_with_fewer_ranks")
    assert kinds(report) == {"leftover", "overlap"}
    assert report.findings[0].summary.startswith("shard-00003-model-00001-of-00001.safetensors, shard-00004")


def test_an_older_single_file_that_hides_the_shards_is_named():
    (found,) = audit(SAMPLES / "broken" / "hf_resaved_over_single_file").findings
    assert (found.kind, found.file) == ("leftover", "model.safetensors")


def test_no_framework_is_imported():
    code = "import rankproof, sys; [rankproof.audit(path) for path in sys.argv[1:]]; print(*sys.modules)"
    paths = [sample(name) for name in SOUND if "ocdbt" not in name and name != "orbax_manager"]
    loaded = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "jax", "deepspeed", "transformers", "tensorstore", "ml_dtypes"} & set(loaded.split())


def test_a_single_file_passes_as_a_folder_and_by_its_own_path(tmp_path):
    write_tensors(tmp_path / "model.safetensors", truth("hf_sharded"))
    assert audit(tmp_path).counts.passed == audit(tmp_path / "model.safetensors").counts.passed == 39


def test_other_weights_and_files_beside_the_model_leave_it_alone(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    for name in ("model.fp16.safetensors", "consolidated.safetensors", "adapter_model.safetensors"):
        write_tensors(folder / name, {"lm_head.weight": ("F16", [1], b"\0<")})
    for name in ("tokenizer.json", "training_args.bin", "._model.safetensors", "latest", ".metadata"):
        (folder / name).write_text("global_step5")
    (folder / "pytorch_model.bin").write_bytes(LFS_POINTER)
    report = merge(folder, tmp_path / "out.safetensors")
    assert (report.verdict, report.warnings) == ("pass", ())
    assert read_tensors(tmp_path / "out.safetensors") == truth("hf_sharded")


def test_damage_to_a_set_that_loaders_do_not_take_only_warns(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    (folder / "consolidated.safetensors").write_bytes(LFS_POINTER)
    report = audit(folder)
    assert (report.verdict, [found.kind for found in report.warnings]) == ("pass", ["lfs-pointer"])
    assert kinds(audit(folder / "consolidated.safetensors")) == {"lfs-pointer"}


def test_a_sharded_variant_is_told_from_the_main_set(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    for shard in list(folder.glob("model-*")):
        shutil.copy(shard, folder / shard.name.replace("model-", "model.fp16-"))
    index = (folder / "model.safetensors.index.json").read_text()
    (folder / "model.safetensors.index.fp16.json").write_text(index.replace("model-", "model.fp16-"))
    assert (audit(folder).verdict, audit(folder).warnings) == ("pass", ())
    assert audit(folder / "model.safetensors.index.fp16.json").counts.passed == 39


def test_links_into_a_cache_are_followed_and_a_dead_one_is_a_missing_file(tmp_path):
    blobs, snapshot = copy_of("hf_sharded", tmp_path), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(os.path.relpath(blob, snapshot))
    assert audit(snapshot).verdict == "pass"
    (blobs / "model-00002-of-00004.safetensors").unlink()
    assert kinds(audit(snapshot)) == {"missing"}


@pytest.mark.parametrize("name", ["dcp_fsdp2", "ds_zero3", "orbax_ocdbt", "hf_sharded"])
def test_an_audit_writes_nothing(name, tmp_path):
    folder = copy_of(name, tmp_path)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before = stamps()
    assert audit(folder).verdict == "pass"
    assert stamps() == before


def test_text_files_from_another_editor_read_like_clean_ones(tmp_path):
    index = copy_of("hf_sharded", tmp_path) / "model.safetensors.index.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    latest = copy_of("ds_zero2", tmp_path) / "latest"
    latest.write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    assert audit(index.parent).verdict == audit(latest.parent).verdict == "pass"


def test_a_loosely_counted_total_size_only_warns(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    with edited_json(folder / "model.safetensors.index.json") as index:
        index["metadata"] = {"total_size": 2 * index["metadata"]["total_size"]}
    report = audit(folder)
    assert (report.verdict, len(report.warnings)) == ("pass", 1)


def test_nan_and_infinity_warn_and_zeros_do_not(tmp_path):
    write_shard(tmp_path, 1, {"w": ((0,), np.zeros(5000))})
    write_shard(tmp_path, 2, {"w": ((5000,), np.array([np.nan, -np.inf, 3e38, np.inf]))})
    report = audit(tmp_path)
    (warning,) = report.warnings
    assert (report.verdict, warning.kind, warning.range) == ("pass", "non-finite", "[5000:5004]")
    assert ": 3 in 1 of its shards" in warning.summary


def test_a_trainers_folder_has_both_its_checkpoints_audited(tmp_path):
    folder = copy_of("ds_zero2", tmp_path)
    write_tensors(folder / "model.safetensors", truth("hf_sharded"))
    assert audit(folder).counts.passed == 8 + 39
    os.truncate(folder / "model.safetensors", 9000)
    assert kinds(audit(folder)) == {"truncated"}


def test_an_orbax_save_that_leaves_out_zero_chunks_merges_with_zeros(tmp_path):
    folder = copy_of("orbax_zarr3", tmp_path)
    with edited_json(folder / "_METADATA") as metadata:
        del metadata["store_array_data_equal_to_fill_value"]
    shutil.rmtree(folder / "params.dense.bias" / "c")
    report = merge(folder, tmp_path / "out.safetensors")
    assert [found.tensor for found in report.warnings] == ["params.dense.bias"]
    assert read_tensors(tmp_path / "out.safetensors") == truth("orbax_zarr3")


def test_a_path_without_a_checkpoint_says_what_was_sought_and_where_one_lies(tmp_path):
    (tmp_path / "notes.json").write_text(json.dumps({}))
    with pytest.raises(rankproof.UsageError, match=r"looked for \.metadata.*torch\.save wrote$"):
        audit(tmp_path)
    copy_of("dcp_even", tmp_path / "run")
    with pytest.raises(rankproof.UsageError, match=r"further down, in .*run/dcp_even$"):
        audit(tmp_path)
    with pytest.raises(rankproof.UsageError, match="its folder holds one"):
        audit(sample("dcp_even") / ".metadata")
    with pytest.raises(rankproof.UsageError, match="there is no"):
        audit(tmp_path / "absent")


def test_ocdbt_without_tensorstore_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(rankproof.UsageError, match="pip install tensorstore"):
        audit(sample("orbax_ocdbt"))


def test_a_file_of_weights_without_tensors_fails(tmp_path):
    write_tensors(tmp_path / "model.safetensors", {})
    assert kinds(audit(tmp_path)) == {"empty"}


def test_torch_files_with_tied_and_strided_weights_merge_as_torch_loads_them(tmp_path):
    import torch
    from safetensors.torch import load_file

    large = torch.arange(1_200_000.0).view(1000, 1200)
    state = {
        "a": large,
        "tied": large,
        "turned": large.T,
        "sliced": large[3::2, 5:900:3],
        "ids": large[0].expand(3, -1),
    }
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert merge(tmp_path, tmp_path / "out").verdict == "pass"
    merged = load_file(tmp_path / "out")
    assert all(torch.equal(merged[name], tensor) for name, tensor in state.items())
