"""Each kind of damage to whole files and their bytes, applied to each format, with and without a seal."""

import os
import shutil
from dataclasses import dataclass

import pytest
from support.checkpoints import LFS_POINTER, copy_of, exchange, flip, kinds, overwrite, sample, truth

from rankproof.checkpoints.api import audit, merge, seal


@dataclass
class Format:
    """Two data files, a tensor with values in the first, and the damage that only a seal shows."""

    first: str
    second: str
    tensor: str | None
    hidden: str = ""


def shard(rank):
    return f"shard-0000{rank}-model-00001-of-00001.safetensors"


def zero(rank):
    return f"global_step1/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


FORMATS = {
    "dcp_even": Format("__1_0.distcp", "__2_0.distcp", "w1", "exchanged"),
    "dcp_fsdp2": Format("__0_0.distcp", "__2_0.distcp", "model.emb.weight"),
    "dcp_fsdp2_tp": Format("__0_0.distcp", "__2_0.distcp", "model.up.weight"),
    "dcp_rank_local": Format("__1_0.distcp", "__3_0.distcp", "model.emb.weight"),
    "dcp_safetensors_payload": Format("__0_0.distcp", "__1_0.distcp", "model.emb.weight", "flipped zeros"),
    "dcp_six_without_crcs": Format("__0_0.distcp", "__5_0.distcp", "grid", "flipped zeros"),
    "megatron_torch_dist": Format("__2_1.distcp", "__0_0.distcp", "layers.fc2"),
    "dcp_hf_sharded": Format(shard(1), shard(2), "emb.weight", "flipped zeros exchanged"),
    "hf_sharded": Format(
        "model-00001-of-00004.safetensors",
        "model-00002-of-00004.safetensors",
        "model.embed_tokens.weight",
        "flipped zeros",
    ),
    "ds_zero2": Format(zero(1), zero(2), "emb.weight"),
    "ds_zero3": Format(zero(1), zero(2), "emb.weight"),
    "orbax_zarr2": Format("emb/1.0", "emb/2.0", "emb", "flipped zeros exchanged"),
    "orbax_zarr3": Format(
        "params.dense.kernel/c/0/1", "params.dense.kernel/c/1/1", "params.dense.kernel", "flipped zeros exchanged"
    ),
    "orbax_ocdbt": Format(
        "ocdbt.process_0/d/9fa5a1f01e1c925d315af911f5b93c41",
        "d/fdf379c219e1d16f0a17a2f29d65ed87",
        None,
        "flipped zeros",
    ),
}


def place_of_values(name, path):
    """Where the file holds some of the true values."""
    if FORMATS[name].tensor is None:
        return 2000
    content, values = path.read_bytes(), truth(name)[FORMATS[name].tensor][2]
    return next(at for start in range(0, len(values), 4) if (at := content.find(values[start : start + 12])) > 0)


DAMAGE = {
    "missing": lambda first, second, at: first.unlink(),
    "emptied": lambda first, second, at: first.write_bytes(b""),
    "truncated": lambda first, second, at: os.truncate(first, first.stat().st_size - 5),
    "lfs": lambda first, second, at: first.write_bytes(LFS_POINTER),
    "unwritten": lambda first, second, at: first.write_bytes(bytes(first.stat().st_size)),
    "zeros": lambda first, second, at: overwrite(first, at, bytes(24)),
    "flipped": lambda first, second, at: flip(first, at + 1, 3),
    "copied": lambda first, second, at: shutil.copy(second, first),
    "exchanged": lambda first, second, at: exchange(first, second),
}
KINDS = {"missing": "missing", "emptied": "truncated", "lfs": "lfs-pointer", "flipped": "bit-flip", "zeros": "zeroed"}


@pytest.mark.parametrize("sealed", [False, True], ids=["bare", "sealed"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FORMATS)
def test_damage_fails_wherever_the_format_or_a_seal_can_show_it(name, damage, sealed, tmp_path):
    folder, files = copy_of(name, tmp_path), FORMATS[name]
    if sealed:
        assert seal(folder).verdict == "pass"
    DAMAGE[damage](folder / files.first, folder / files.second, place_of_values(name, folder / files.first))
    report = merge(folder, tmp_path / "out.safetensors")
    if damage in files.hidden.split() and not sealed:
        assert report.exit_status == 0 or name == "orbax_ocdbt"  # Compressed values may no longer unpack.
        return
    assert report.exit_status == 1
    assert report.counts.failed
    assert os.listdir(tmp_path) == [name]
    if (name, damage, sealed) != ("dcp_hf_sharded", "missing", False):  # Only the gap shows.
        assert {found.file for found in report.findings} & {files.first, files.second}
        assert damage not in KINDS or KINDS[damage] in kinds(report) or name == "orbax_ocdbt"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("dcp_even", ".metadata"),
        ("dcp_rank_local", "__3.metadata"),
        ("megatron_torch_dist", "common.pt"),
        ("megatron_torch_dist", "metadata.json"),
        ("hf_sharded", "model.safetensors.index.json"),
        ("ds_zero2", "global_step1/mp_rank_00_model_states.pt"),
        ("ds_zero3", "global_step1/zero_pp_rank_2_mp_rank_00_model_states.pt"),
        ("orbax_zarr2", "_METADATA"),
        ("orbax_zarr2", "grid/.zarray"),
        ("orbax_zarr3", "mask/zarr.json"),
        ("orbax_zarr3", "_strings.json"),
        ("orbax_ocdbt", "manifest.ocdbt"),
        ("orbax_ocdbt", "ocdbt.process_0/manifest.ocdbt"),
        ("orbax_manager", "state/_METADATA"),
    ],
)
@pytest.mark.parametrize("damage", ["missing", "emptied", "truncated", "lfs", "unwritten"])
def test_a_damaged_metadata_file_fails_and_is_named(name, file, damage, tmp_path):
    folder = copy_of(name, tmp_path)
    DAMAGE[damage](folder / file, None, None)
    report = audit(folder)
    assert report.exit_status == 1
    assert report.findings[0].file == file


def test_a_flipped_bit_is_traced_to_its_element(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    element = truth("dcp_even")["w1"][2][4 * (11 * 48 + 7) :][:8]
    at = (folder / "__1_0.distcp").read_bytes().index(element)
    flip(folder / "__1_0.distcp", at + 2, 5)
    (found,) = audit(folder).findings
    assert (found.kind, found.tensor, found.range, found.file) == ("bit-flip", "w1", "[8:16, 0:48]", "__1_0.distcp")
    assert found.details[0] == f"flipping bit 5 of byte {at + 2:,} (element [11, 7]) would restore the CRC"


def test_a_flip_in_any_byte_of_a_torch_zip_is_found(tmp_path):
    path = copy_of("megatron_torch_dist", tmp_path) / "common.pt"
    content = path.read_bytes()
    for at in range(0, len(content), 3):
        flip(path, at, at % 8)
        assert audit(path.parent).exit_status == 1, at
        path.write_bytes(content)


def test_a_missing_file_is_told_with_what_it_held(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    (folder / "__2_0.distcp").unlink()
    (found,) = audit(folder).findings
    assert (found.tensor, found.range) == ("w0", "[16:24, 0:48]")


@pytest.mark.parametrize("name", ["dcp_fsdp2", "dcp_safetensors_payload", "hf_sharded", "ds_zero2", "ds_zero3"])
def test_exchanged_files_are_called_so(name, tmp_path):
    folder, files = copy_of(name, tmp_path), FORMATS[name]
    exchange(folder / files.first, folder / files.second)
    assert {(f.kind, f.file) for f in audit(folder).findings} == {
        ("misplaced", files.first),
        ("misplaced", files.second),
    }


@pytest.mark.parametrize("name", ["dcp_even", "dcp_hf_sharded", "hf_sharded", "ds_zero3", "orbax_zarr2", "orbax_zarr3"])
def test_bytes_after_a_files_end_fail(name, tmp_path):
    path = copy_of(name, tmp_path) / FORMATS[name].first
    path.write_bytes(path.read_bytes() + b"from a longer file")
    assert audit(tmp_path / name).exit_status == 1


@pytest.mark.parametrize("name", ["ds_zero2_tied", "ds_zero3_tied"])
def test_each_zero_file_from_the_step_before_is_stale(name, tmp_path):
    for number, old in enumerate((sample(name) / "global_step1").iterdir()):
        folder = copy_of(name, tmp_path / str(number))
        shutil.copy(old, folder / "global_step2")
        assert [(f.kind, f.file) for f in audit(folder).findings] == [("stale", f"global_step2/{old.name}")]


@pytest.mark.parametrize(
    ("name", "source", "leftover", "verdict"),
    [
        ("dcp_even", "__3_0.distcp", "__4_0.distcp", "pass"),
        ("dcp_even", ".metadata", ".metadata.tmp", "pass"),
        ("dcp_even", ".metadata", "__0.metadata", "pass"),
        ("hf_sharded", "model-00001-of-00004.safetensors", "model-00001-of-00007.safetensors", "pass"),
        ("hf_sharded", "model-00001-of-00004.safetensors", "model.safetensors", "fail"),
        ("dcp_hf_sharded", shard(2), shard(5), "fail"),
        ("dcp_hf_sharded", shard(2), "model.safetensors", "fail"),
        ("ds_zero2", zero(2), zero(3), "fail"),
        ("ds_zero3", zero(2), zero(2).replace("zero_pp", "bf16_zero_pp"), "fail"),
        ("orbax_zarr2", "emb/3.0", "emb/4.0", "pass"),
    ],
)
def test_a_leftover_fails_only_if_a_loader_would_read_it(name, source, leftover, verdict, tmp_path):
    folder = copy_of(name, tmp_path)
    shutil.copy(folder / source, folder / leftover)
    report = audit(folder)
    assert report.verdict == verdict
    assert leftover in {found.file for found in (report.findings or report.warnings)}


@pytest.mark.parametrize("with_shards", [False, True])
def test_a_single_file_only_warns_of_an_index_that_is_bare_or_agrees(with_shards, tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    shutil.copy(f"{sample('hf_sharded')}.truth.safetensors", folder / "model.safetensors")
    for path in [] if with_shards else list(folder.glob("model-*")):
        path.unlink()
    report = audit(folder)
    assert (report.verdict, [found.kind for found in report.warnings]) == ("pass", ["leftover"])


def test_an_orbax_save_that_was_never_committed_fails(tmp_path):
    folder = copy_of("orbax_zarr2", tmp_path).rename(tmp_path / "7.orbax-checkpoint-tmp-0")
    assert kinds(audit(folder)) == {"unfinished"}


def test_zero_files_left_by_a_save_from_more_ranks_are_leftovers(tmp_path):
    folder = copy_of("ds_zero1_tied", tmp_path)
    shutil.copy(sample("ds_zero2") / zero(2), folder / "global_step2")
    assert [(f.kind, f.file) for f in audit(folder).findings] == [("leftover", zero(2).replace("step1", "step2"))]
