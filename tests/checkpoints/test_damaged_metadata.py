"""Gaps, overlaps and duplicates, and metadata that disagrees with the data."""

import copy
import shutil
import struct
from zlib import crc32

import numpy as np
import pytest
from support.checkpoints import (
    copy_of,
    edited_json,
    edited_metadata,
    flip,
    kinds,
    read_tensors,
    resized,
    rewrite_zip,
    split_safetensors,
    truth,
    write_safetensors,
    write_shard,
    write_tensors,
)

from rankproof.checkpoints.api import audit

DCP = {
    "dcp_even": (".metadata", "w1"),
    "dcp_fsdp2_tp": (".metadata", "model.up.weight"),
    "dcp_safetensors_payload": (".metadata", "model.emb.weight"),
    "dcp_rank_local": ("__1.metadata", "model.emb.weight"),
    "dcp_six_zstd": (".metadata", "hsdp"),
    "megatron_torch_dist": (".metadata", "emb"),
}


def stored_at(metadata, tensor, chunk):
    offsets = chunk.state["offsets"].args
    indexes = [index for index in metadata["storage_data"] if index.state["fqn"] == tensor]
    return next(index for index in indexes if index.state["offset"].args == offsets)


def drop(metadata, tensor, chunks):
    chunks.pop(0)


def drop_with_its_storage(metadata, tensor, chunks):
    del metadata["storage_data"][stored_at(metadata, tensor, chunks.pop(0))]


def drop_its_storage(metadata, tensor, chunks):
    del metadata["storage_data"][stored_at(metadata, tensor, chunks[0])]


def drop_the_tensor(metadata, tensor, chunks):
    del metadata["state_dict_metadata"][tensor]


def shift(metadata, tensor, chunks):
    index, offsets = stored_at(metadata, tensor, chunks[0]), chunks[0].state["offsets"]
    index.state["offset"] = chunks[0].state["offsets"] = resized(offsets, offsets.args[0][0] + 1, *offsets.args[0][1:])


def widen(metadata, tensor, chunks):
    sizes = chunks[0].state["sizes"]
    chunks[0].state["sizes"] = resized(sizes, sizes.args[0][0] + 1, *sizes.args[0][1:])


def repeat(metadata, tensor, chunks):
    chunks.append(copy.copy(chunks[0]))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (drop, {"gap"}),
        (drop_with_its_storage, {"gap"}),
        (drop_its_storage, {"missing"}),
        (drop_the_tensor, {"gap"}),
        (shift, {"gap", "overlap"}),
        (widen, {"overlap"}),
        (repeat, {"duplicate"}),
    ],
)
@pytest.mark.parametrize("name", DCP)
def test_an_edit_to_dcps_metadata_fails_with_its_kind(name, edit, expected, tmp_path):
    folder, (file, tensor) = copy_of(name, tmp_path), DCP[name]
    with edited_metadata(folder / file):
        pass
    assert audit(folder).verdict == "pass"
    with edited_metadata(folder / file) as metadata:
        chunks = metadata["state_dict_metadata"][tensor].state["chunks"]
        chunks.sort(key=lambda chunk: chunk.state["offsets"].args)
        edit(metadata, tensor, chunks)
    assert expected <= {found.kind for found in audit(folder).findings if found.tensor == tensor}


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [
        (5, 8, [("gap", "[4:5, 0:3]")]),
        (3, 8, [("overlap", "[3:4, 0:3]")]),
        (3, 7, [("gap", "[7:8, 0:3]"), ("overlap", "[3:4, 0:3]")]),
        (0, 4, [("gap", "[4:8, 0:3]"), ("duplicate", "[0:4, 0:3]")]),
    ],
)
def test_dcp_safetensors_names_each_gap_and_overlap(start, stop, expected, tmp_path):
    for rank, (first, end) in enumerate([(0, 4), (start, stop), (8, 12)], 1):
        write_shard(tmp_path, rank, {"w": ((first, 0), np.full((end - first, 3), rank))})
    assert [(found.kind, found.range) for found in audit(tmp_path).findings] == expected


def test_an_index_and_its_files_are_compared_in_both_directions(tmp_path):
    def after(number, edit):
        folder = copy_of("hf_sharded", tmp_path / str(number))
        with edited_json(folder / "model.safetensors.index.json") as index:
            edit(index["weight_map"], index["metadata"])
        return kinds(audit(folder))

    first, last = "model-00001-of-00004.safetensors", "model-00004-of-00004.safetensors"
    assert after(0, lambda homes, _: homes.pop("lm_head.weight")) == {"gap"}
    assert after(1, lambda homes, _: homes.update(ghost=first)) == {"missing"}
    assert after(2, lambda homes, _: homes.update({"lm_head.weight": first})) == {"missing", "misplaced"}
    assert after(3, lambda homes, _: [homes.pop(name) for name in list(homes) if homes[name] == last]) == {"gap"}
    assert after(4, lambda _, totals: totals.update(total_size=23372)) == {"metadata"}


def test_a_tensor_in_two_files_is_a_duplicate(tmp_path):
    path = copy_of("hf_sharded", tmp_path) / "model-00001-of-00004.safetensors"
    write_tensors(path, read_tensors(path) | {"lm_head.weight": ("F32", [37, 12], bytes(37 * 48))})
    assert [(found.kind, found.tensor) for found in audit(path.parent).findings] == [("duplicate", "lm_head.weight")]


def test_a_header_must_claim_each_byte_once_and_each_name_once(tmp_path):
    path = tmp_path / "model.safetensors"
    write_tensors(path, {name: ("U8", [4], b"1234") for name in "abc"})
    header, data = split_safetensors(path)
    write_safetensors(path, header | {"b": header["a"]}, data)
    assert kinds(audit(tmp_path)) == {"gap", "overlap"}
    write_safetensors(path, header, data)
    path.write_bytes(path.read_bytes().replace(b'"b"', b'"a"'))
    assert kinds(audit(tmp_path)) == {"duplicate"}


@pytest.mark.parametrize(("rows", "kind"), [(40, "gap"), (20, "extra-bytes")])
@pytest.mark.parametrize("name", ["ds_zero2", "ds_zero3"])
def test_zero_shapes_that_do_not_match_the_partitions_fail(name, rows, kind, tmp_path):
    folder = copy_of(name, tmp_path)
    for path in folder.glob("*/*_model_states.pt"):
        rewrite_zip(path, lambda entry, content: content)
    assert audit(folder).verdict == "pass"
    for path in folder.glob("*/*_model_states.pt"):
        rewrite_zip(path, lambda entry, content: content.replace(b"K%K\n\x86", b"K" + bytes([rows]) + b"K\n\x86"))
    assert kinds(audit(folder)) & {kind, "metadata"}


@pytest.mark.parametrize("change", [{"shape": [69, 41]}, {"shape": [115, 41]}, {"chunks": [46, 41]}, {"dtype": "<f8"}])
def test_a_zarr_header_that_does_not_fit_its_chunks_fails(change, tmp_path):
    folder = copy_of("orbax_zarr2", tmp_path)
    with edited_json(folder / "big" / ".zarray") as header:
        header.update(change)
    assert {found.tensor for found in audit(folder).findings} == {"big"}


@pytest.mark.parametrize("name", ["orbax_zarr2", "orbax_ocdbt"])
def test_an_array_that_the_tree_omits_is_a_gap(name, tmp_path):
    folder = copy_of(name, tmp_path)
    with edited_json(folder / "_METADATA") as metadata:
        del metadata["tree_metadata"]["('emb',)"]
    assert [(found.kind, found.tensor) for found in audit(folder).findings] == [("gap", "emb")]


def test_a_chunk_deleted_from_an_ocdbt_store_is_missing(tmp_path):
    import tensorstore

    folder = copy_of("orbax_ocdbt", tmp_path)
    del tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()["grid/1.0"]
    assert [(f.kind, f.tensor, f.range) for f in audit(folder).findings] == [("missing", "grid", "[7:14, 0:23]")]


def test_an_ocdbt_tree_of_many_levels_is_read_whole(tmp_path):
    import tensorstore

    folder = copy_of("orbax_ocdbt", tmp_path)
    store = {"driver": "ocdbt", "base": f"file://{folder}/"}
    old = tensorstore.KvStore.open(store).result()
    contents = {key: old[key] for key in old.list().result()}
    (folder / "manifest.ocdbt").unlink()
    new = tensorstore.KvStore.open(store | {"config": {"max_decoded_node_bytes": 300}}).result()
    for key, content in contents.items():
        new[key] = content
    report = audit(folder)
    assert (report.verdict, report.shards) == ("pass", 17)


def replace_value(path, old, new):
    """Changes an entry of a run of zips, and its two CRCs with it, as another save would have written it."""
    content = path.read_bytes()
    before, after = (old + b"PK\7\x08", new + b"PK\7\x08"), [struct.pack("<L", crc32(part)) for part in (old, new)]
    assert before[0] in content
    path.write_bytes(content.replace(*before).replace(*after))


def test_replicas_that_differ_fail(tmp_path):
    folder = copy_of("dcp_rank_local", tmp_path)
    scale = truth("dcp_rank_local")["model.scale"][2]
    replace_value(folder / "__2_0.distcp", scale, scale[::-1])
    assert [(f.kind, f.tensor, f.file) for f in audit(folder).findings] == [
        ("disagreement", "model.scale", "__2_0.distcp")
    ]


def test_a_rank_local_metadata_file_under_another_ranks_name_fails(tmp_path):
    folder = copy_of("dcp_rank_local", tmp_path)
    shutil.copy(folder / "__1.metadata", folder / "__2.metadata")
    assert [(found.kind, found.file) for found in audit(folder).findings] == [("misplaced", "__2.metadata")]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_dcp_file_from_another_optimizer_step_is_stale(rank, tmp_path):
    path = copy_of("dcp_fsdp2", tmp_path) / f"__{rank}_0.distcp"
    step = truth("dcp_fsdp2")["optim.state.up.bias.step"][2]
    replace_value(path, step, struct.pack("<f", 900))
    assert [(found.kind, found.file) for found in audit(path.parent).findings] == [("stale", path.name)]


def test_counters_that_differ_within_a_file_only_warn(tmp_path):
    for rank in (1, 2):
        boxes = {f"state.{name}.exp_avg": ((rank - 1,), np.ones(1)) for name in range(40)}
        steps = {f"state.{name}.step": ((), np.array(5 if name > 8 else 2)) for name in range(rank - 1, 40, 2)}
        write_shard(tmp_path, rank, boxes | steps)
    report = audit(tmp_path)
    assert (report.verdict, [found.kind for found in report.warnings]) == ("pass", ["stale"])
    assert "5 (31 of them), 2 (9 of them)" in report.warnings[0].summary
    write_shard(tmp_path, 1, {name: ((0,), part) for name, (_, part) in boxes.items()} | _steps(range(0, 40, 2), 4))
    write_shard(tmp_path, 2, boxes | _steps(range(1, 40, 2), 5))
    assert kinds(audit(tmp_path)) == {"stale"}


def _steps(names, step):
    return {f"state.{name}.step": ((), np.array(step)) for name in names}


def test_a_tiled_tensor_only_warns_of_its_equal_chunks(tmp_path):
    folder = copy_of("orbax_zarr2", tmp_path)
    for row in (1, 2, 3):
        shutil.copy(folder / "emb" / "0.0", folder / "emb" / f"{row}.0")
    report = audit(folder)
    assert (report.verdict, [found.kind for found in report.warnings]) == ("pass", ["copied"])


@pytest.mark.parametrize(
    ("name", "file", "word"),
    [
        ("dcp_even", ".metadata", b"torch.strided"),
        ("dcp_even", ".metadata", b"checkpoint.filesystem"),
        ("orbax_zarr2", "_METADATA", b"store_array_data"),
        ("orbax_zarr2", "_METADATA", b"key_type"),
        ("orbax_zarr2", "emb/.zarray", b"dimension_separator"),
    ],
)
def test_a_flipped_bit_in_a_word_that_only_the_loader_needs_fails(name, file, word, tmp_path):
    path = copy_of(name, tmp_path) / file
    flip(path, path.read_bytes().index(word) + 1)
    assert [(found.kind, found.file) for found in audit(tmp_path / name).findings] == [("metadata", file)]
