"""Input that is only too large for rankproof is inconclusive. What shows it to be damaged is still a finding."""

import os
import pickle
import zipfile

import pytest
from support.checkpoints import (
    copy_of,
    edited_json,
    kinds,
    overwrite,
    rewrite_zip,
    sample,
    write_safetensors,
    write_tensors,
)
from support.command import rankproof

from rankproof.checkpoints import limits
from rankproof.checkpoints.api import audit, merge, seal
from rankproof.units import GIB

SEAL = "rankproof.seal.json"


def stretch(path, size):
    """Puts a hole before the file's last bytes, so that it has `size` bytes and takes no room."""
    tail = path.read_bytes()[-32:]
    overwrite(path, size - len(tail), tail)


def assert_inconclusive(folder, *words):
    out = folder.parent / "out.safetensors"
    for report in (audit(folder), merge(folder, out), seal(folder)):
        assert (report.exit_status, report.findings, report.counts.passed) == (3, (), 0), report
        assert all(word in report.summary for word in ("limit", *words)), report.summary
        assert "earlier checkpoint" not in str(report)
    assert not out.exists() and not (folder / SEAL).exists()


def test_the_command_names_the_file_and_the_limit_and_exits_3(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    stretch(folder / ".metadata", 16 * GIB + 1)
    result = rankproof("audit", folder)
    assert result.status == 3, result
    assert ".metadata has 17,179,869,185 bytes of metadata, above rankproof's limit of 16 GiB" in result.stdout


def test_the_metadata_of_405_billion_parameters_on_16384_ranks_needs_only_the_memory(tmp_path, monkeypatch):
    folder = copy_of("dcp_even", tmp_path)
    stretch(folder / ".metadata", 3400 * 16384 * 132)
    monkeypatch.setattr(limits, "available_memory", lambda: 32 * GIB)
    assert_inconclusive(folder, ".metadata would take about 41.1 GiB of memory", "32 GiB")


def test_a_file_that_the_system_returns_in_parts_is_not_taken_for_truncated(monkeypatch):
    """As Linux does with 2 GiB and more."""
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, length, start: pread(descriptor, min(length, 1000), start))
    assert audit(sample("dcp_even")).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "limit", "value", "file"),
    [
        ("dcp_even", "DCP_METADATA_BYTES", 100, ".metadata"),
        ("dcp_rank_local", "DCP_METADATA_BYTES", 100, "__0.metadata"),
        ("megatron_torch_dist", "DCP_METADATA_BYTES", 100, ".metadata"),
        ("dcp_even", "PICKLE_NESTING", 1, ".metadata"),
        ("dcp_even", "PICKLE_BYTES", 100, "__0_0.distcp"),
        ("dcp_even", "DIMENSIONS", 1, ".metadata"),
        ("dcp_six_zstd", "UNPACKED_EXTRA_BYTES", 0, "__0_0.distcp"),
        ("dcp_safetensors_payload", "HEADER_BYTES", 100, "__0_0.distcp"),
        ("dcp_hf_sharded", "HEADER_BYTES", 100, "shard-00001"),
        ("hf_sharded", "HEADER_BYTES", 100, "model-00001"),
        ("hf_sharded", "JSON_BYTES", 100, "model.safetensors.index.json"),
        ("ds_zero2", "PICKLE_BYTES", 100, "_states.pt"),
        ("ds_zero3", "PICKLE_BYTES", 1000, "_states.pt"),
        ("orbax_zarr2", "JSON_BYTES", 100, "_METADATA"),
        ("orbax_zarr3", "CHUNKS", 1, "zarr.json"),
        ("orbax_ocdbt", "CHUNKS", 1, "/d/"),
    ],
)
def test_a_sound_checkpoint_beyond_a_limit_is_inconclusive(name, limit, value, file, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    assert_inconclusive(copy_of(name, tmp_path), file)


@pytest.mark.parametrize(
    "content",
    [b"\x80\x04})" + b"\x85" * 200_000 + b"Ns.", b"\x80\x04})" + b"q\0h\0\x86" * 80 + b"Ns."],
    ids=["deep key", "shared key"],
)
def test_a_pickle_whose_key_could_not_be_hashed_is_inconclusive(content, tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    (folder / ".metadata").write_bytes(content)
    assert_inconclusive(folder, "256 parts")


def test_a_pickle_with_too_many_loose_values_is_inconclusive(tmp_path, monkeypatch):
    folder = copy_of("dcp_even", tmp_path)
    (folder / ".metadata").write_bytes(pickle.dumps(tuple(range(20_000))))
    monkeypatch.setattr(limits, "PICKLE_STACK", 10_000)
    assert_inconclusive(folder, "10,000")


@pytest.mark.parametrize("value", ["[" * 100_000 + "]" * 100_000, "7" * 5000], ids=["nesting", "digits"])
def test_json_that_python_cannot_read_is_inconclusive(value, tmp_path):
    index = copy_of("hf_sharded", tmp_path) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("{", f'{{"extra": {value},', 1))
    assert_inconclusive(index.parent, index.name)


def test_a_long_zarr_header_is_not_cut_off_and_called_unreadable(tmp_path, monkeypatch):
    folder = copy_of("orbax_zarr2", tmp_path)
    with edited_json(folder / "big" / ".zarray") as header:
        header["note"] = "x" * 100_000
    monkeypatch.setattr(limits, "JSON_BYTES", 100_000)
    assert_inconclusive(folder, "big/.zarray")


def test_a_tensor_of_33_dimensions_is_inconclusive_by_its_own_path_too(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_tensors(folder / "model.safetensors", {"w": ("U8", [1] * 33, b"1")})
    assert_inconclusive(folder, "model.safetensors has a shape of 33 dimensions")
    assert audit(folder / "model.safetensors").exit_status == 3


def test_a_tensor_that_is_expanded_from_one_element_is_inconclusive(tmp_path):
    (folder := tmp_path / "model").mkdir()
    # What torch.save writes for {"w": torch.zeros(1, dtype=torch.uint8).expand(2**30)}.
    storage = b"(\x8c\7storagectorch\nByteStorage\n\x8c\0010\x8c\3cpuK\1tQ"
    view = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0J\0\0\0\x40\x85K\0\x85\x89}tR"
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\4}\x8c\1w" + view + b"s.")
        archive.writestr("model/data/0", b"\0")
    assert_inconclusive(folder, "expanded to 1,073,741,824 elements")


def test_weights_that_no_loader_takes_cannot_make_the_audit_inconclusive(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    write_tensors(folder / "other.safetensors", {"w": ("U8", [1] * 33, b"1")})
    report = audit(folder)
    assert report.verdict == "pass" and any("other.safetensors has a shape of 33" in note for note in report.notes)


def test_a_seal_too_large_to_read_is_neither_written_nor_called_broken_nor_replaced(tmp_path, monkeypatch):
    folder = copy_of("dcp_even", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "JSON_BYTES", 100)
        assert (seal(folder).exit_status, (folder / SEAL).exists()) == (3, False)
    seal(folder)
    written = (folder / SEAL).stat()
    monkeypatch.setattr(limits, "JSON_BYTES", 100)
    assert [(report.exit_status, SEAL in report.summary) for report in (audit(folder), seal(folder))] == [(3, True)] * 2
    assert (folder / SEAL).stat().st_ino == written.st_ino


def test_a_seal_still_shows_a_change_beyond_a_limit(tmp_path, monkeypatch):
    folder = copy_of("dcp_even", tmp_path)
    seal(folder)
    monkeypatch.setattr(limits, "DCP_METADATA_BYTES", 100)
    assert audit(folder).exit_status == 3
    overwrite(folder / "__1_0.distcp", 1000, b"changed")
    assert [(found.kind, found.file) for found in audit(folder).findings] == [("changed", "__1_0.distcp")]


def test_damage_that_was_found_before_a_limit_stands_and_what_was_not_reached_is_no_gap(tmp_path):
    folder = copy_of("dcp_hf_sharded", tmp_path)
    first, second, *_ = sorted(folder.glob("shard-*"))
    os.truncate(first, first.stat().st_size - 1)
    write_tensors(second, {"w": ("U8", [1] * 33, b"1")})
    report = audit(folder)
    assert kinds(report) == {"truncated"} and f"stopped because {second.name}" in report.notes[-1]


def test_metadata_beyond_the_limit_that_ends_in_zeros_is_damage(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    os.truncate(folder / ".metadata", 17 * GIB)
    assert kinds(audit(folder)) == {"zeroed"}


@pytest.mark.parametrize("size", [1000, GIB], ids=["beyond the file", "into the values"])
def test_a_header_length_beyond_the_limit_that_the_file_contradicts_is_damage(size, tmp_path):
    path = tmp_path / "model.safetensors"
    write_safetensors(path, {"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}, b"")
    os.truncate(path, path.stat().st_size + size)
    overwrite(path, 3, b"\x10")
    assert kinds(audit(path)) == {"metadata"}


def test_a_zero_save_that_claims_two_million_ranks_lacks_their_files(tmp_path):
    folder = copy_of("ds_zero3", tmp_path)

    def claim(name, content):
        head, word, rest = content.partition(b"partition_count")
        return head + word + rest[:2] + b"J" + (2_000_000).to_bytes(4, "little") + rest[4:] if word else content

    for path in folder.glob("*/*optim_states.pt"):
        rewrite_zip(path, claim)
    assert "missing" in kinds(audit(folder))
