import hashlib
import json
import shutil

import pytest
from support.checkpoints import SAMPLES, SOUND, copy_of, edited_json, flip, kinds, read_tensors, write_tensors

from rankproof import UsageError
from rankproof.checkpoints.api import audit, seal

SEAL = "rankproof.seal.json"


def sealed(name, parent):
    folder = copy_of(name, parent)
    assert seal(folder).written == str(folder / SEAL)
    return folder


@pytest.mark.parametrize("name", SOUND)
def test_a_seal_holds_each_files_sha256_and_survives_a_move(name, tmp_path):
    folder = sealed(name, tmp_path).rename(tmp_path / "moved")
    (folder / "README.md").write_text("Added later.")
    report = audit(folder)
    assert (report.verdict, report.sealed, report.warnings) == ("pass", True, ())
    assert not any(note.startswith("without a seal") for note in report.notes)
    for file, entry in json.loads((folder / SEAL).read_text())["files"].items():
        assert entry["sha256"] == hashlib.sha256((folder / file).read_bytes()).hexdigest()


def test_a_seal_of_the_first_version_is_still_read(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    shutil.copy(SAMPLES / "hf_sharded.seal-1.json", folder / SEAL)
    assert (audit(folder).verdict, audit(folder).sealed) == ("pass", True)


def test_a_shard_from_another_step_is_found_and_its_tensor_named(tmp_path):
    path = sealed("hf_sharded", tmp_path) / "model-00004-of-00004.safetensors"
    write_tensors(path, read_tensors(path))
    seal(path.parent, replace=True)
    write_tensors(path, read_tensors(path) | {"lm_head.weight": ("F32", [37, 12], b"ABCD" * 37 * 12)})
    (found,) = audit(path.parent).findings
    assert (found.kind, found.file, found.tensor, found.range) == (
        "changed",
        path.name,
        "lm_head.weight",
        "[0:37, 0:12]",
    )
    assert audit(path).exit_status == 1


@pytest.mark.parametrize(
    ("name", "source", "added"),
    [
        ("dcp_even", "__3_0.distcp", "__4_0.distcp"),
        ("hf_sharded", "model-00001-of-00004.safetensors", "adapter_model.safetensors"),
        ("orbax_zarr2", "emb/3.0", "emb/4.0"),
        ("orbax_ocdbt", "manifest.ocdbt", "d/0123"),
    ],
)
def test_an_added_shard_fails(name, source, added, tmp_path):
    folder = sealed(name, tmp_path)
    shutil.copy(folder / source, folder / added)
    assert [(found.kind, found.file) for found in audit(folder).findings] == [("added", added)]


def test_only_a_seal_shows_the_loss_of_the_last_rank_or_of_all(tmp_path):
    bare, folder = copy_of("dcp_hf_sharded", tmp_path / "bare"), sealed("dcp_hf_sharded", tmp_path)
    for each in (bare, folder):
        (each / "shard-00004-model-00001-of-00001.safetensors").unlink()
    assert "the loss of the last ranks" in audit(bare).notes[-1]
    assert kinds(audit(folder)) == {"missing"}
    for path in list(folder.glob("*.safetensors")):
        path.unlink()
    assert [found.kind for found in audit(folder).findings] == ["missing"] * 4


@pytest.mark.parametrize(("sealed_at", "audited_at"), [("", "global_step1"), ("global_step1", "")])
def test_either_of_deepspeeds_two_folders_finds_the_seal(sealed_at, audited_at, tmp_path):
    folder = copy_of("ds_zero2", tmp_path)
    seal(folder / sealed_at)
    report = audit(folder / audited_at)
    assert (report.verdict, report.sealed) == ("pass", True)


def test_damage_is_never_sealed_nor_a_broken_seal_replaced_unasked(tmp_path):
    damaged = copy_of("dcp_even", tmp_path)
    flip(damaged / "__1_0.distcp", 1000)
    assert seal(damaged).exit_status == 1
    assert not (damaged / SEAL).exists()
    folder = sealed("hf_sharded", tmp_path)
    first = (folder / SEAL).read_bytes()
    assert (seal(folder).exit_status, (folder / SEAL).read_bytes()) == (0, first)
    flip(folder / "model-00001-of-00004.safetensors", 5000)
    assert (seal(folder).exit_status, (folder / SEAL).read_bytes()) == (1, first)
    assert seal(folder, replace=True).exit_status == audit(folder).exit_status == 0


def test_a_changed_seal_fails_and_a_newer_one_is_refused(tmp_path):
    folder = sealed("dcp_even", tmp_path)
    with edited_json(folder / SEAL) as content:
        del content["files"]["__1_0.distcp"]
    assert kinds(audit(folder)) == {"seal"}
    with edited_json(folder / SEAL) as content:
        content["rankproof_seal"] = 2
    with pytest.raises(UsageError, match="needs a newer rankproof"):
        audit(folder)
