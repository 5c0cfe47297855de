"""Nothing in a checkpoint is run, leads outside it, or costs more than its size; no content ends in a traceback."""

import json
import os
import pickle
import random
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import (
    copy_of,
    edited_json,
    edited_metadata,
    kinds,
    read_tensors,
    resized,
    rewrite_zip,
    sample,
    truth,
    write_safetensors,
)
from support.mutation import mutate_bytes

from rankproof import UsageError
from rankproof.checkpoints.api import audit, diff, merge, seal
from rankproof.checkpoints.containers import pickles
from rankproof.checkpoints.results import DamageError

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_values_read_as_the_standard_unpickler_reads_them(value, protocol):
    assert pickles.load(pickle.dumps(value, protocol)).value == value


OPERATIONS = [bytes([code]) for code in b"()]}NRQabeshjqrtu01cKJG\0\n\x81\x85\x86\x87\x8c\x8f\x90\x91\x92\x93\x94"]
OPERATIONS += [b"ctorch\nSize\n", b"\x8c\1a", b"\x8c\1\xff", b"h\0", b"K\1", b"}(", b"]("]


def test_any_run_of_operations_is_a_value_or_damage_and_never_another_exception():
    rng = random.Random(0)
    for _ in range(50_000):
        with suppress(DamageError):
            pickles.load(b"".join(rng.choices(OPERATIONS, k=rng.randint(0, 7))) + b".")


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_in_a_pickle_is_run(protocol, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    planted = pickle.dumps(Planted(), protocol)
    dcp, zero = copy_of("dcp_even", tmp_path), copy_of("ds_zero2", tmp_path)
    (dcp / ".metadata").write_bytes(planted)
    for path in zero.glob("*/*.pt"):
        rewrite_zip(path, lambda name, content: planted if name == "data.pkl" else content)
    assert audit(dcp).exit_status == audit(zero).exit_status == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("absolute", [False, True])
def test_a_name_never_leads_outside_even_to_the_right_file(absolute, tmp_path):
    def moved(folder, name):
        (folder / name).rename(tmp_path / name)
        return str(tmp_path / name) if absolute else f"../{name}"

    dcp, model, zero, orbax = (copy_of(n, tmp_path) for n in ("dcp_even", "hf_sharded", "ds_zero2", "orbax_zarr2"))
    with edited_metadata(dcp / ".metadata") as metadata:
        place = next(iter(metadata["storage_data"].values())).state
        place["relative_path"] = moved(dcp, place["relative_path"])
    with edited_json(model / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = moved(model, index["weight_map"]["lm_head.weight"])
    (zero / "latest").write_text(moved(zero, "global_step1"))
    with edited_json(orbax / "_METADATA") as tree:
        tree["tree_metadata"]["('emb',)"]["key_metadata"][0]["key"] = moved(orbax, "emb")
    assert [kinds(audit(folder)) for folder in (dcp, model, zero, orbax)] == [{"escape"}] * 4


def test_a_pipe_in_place_of_a_shard_is_not_waited_for(tmp_path):
    path = copy_of("dcp_even", tmp_path) / "__1_0.distcp"
    path.unlink()
    os.mkfifo(path)
    assert kinds(audit(path.parent)) == {"missing"}


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04Nr\xff\xff\xff\xff.",
        b"\x80\x04\x8e" + b"\xff" * 7 + b"\x7f.",
        b"\x80\x04" + b"(" * 100_000,
        b"\x80\x04]q\0h\0a.",
    ],
    ids=["memo", "length", "marks", "cycle"],
)
def test_an_absurd_pickle_is_refused(content, tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    (folder / ".metadata").write_bytes(content)
    assert kinds(audit(folder)) == {"metadata"}


def test_absurd_sizes_and_counts_that_the_files_contradict_are_damage(tmp_path):
    path = tmp_path / "model.safetensors"
    for content in (b"\xff" * 16, (200_000).to_bytes(8, "little") + b"[" * 200_000):
        path.write_bytes(content)
        assert kinds(audit(tmp_path)) == {"metadata"}
    for shape in ([1 << 55], [1 << 40, 1 << 40], [1 << 70]):
        write_safetensors(path, {"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}, b"1")
        assert kinds(audit(tmp_path)) == {"metadata"}
    dcp, orbax = copy_of("dcp_even", tmp_path), copy_of("orbax_zarr2", tmp_path)
    for length, kind in ((1 << 30, "gap"), (1 << 40, "metadata")):
        with edited_metadata(dcp / ".metadata") as metadata:
            tensor = metadata["state_dict_metadata"]["w0"].state
            tensor["size"] = resized(tensor["size"], length, length)
        assert kinds(audit(dcp)) == {kind}
    with edited_json(orbax / "big" / ".zarray") as header:
        header["shape"] = [92 << 30, 41]
    assert kinds(audit(orbax)) == {"missing"}


def test_an_absurd_number_of_files_costs_nothing(tmp_path):
    write_safetensors(tmp_path / "model-00001-of-999999999.safetensors", {}, b"")
    assert kinds(audit(tmp_path)) == {"missing"}


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 55,
    (1 << 63) - 1,
    1 << 70,
    1.5,
    "",
    "x",
    "..",
    "\0",
    "\ud800",
    [],
    [[]],
    [0],
    [2, 2, 2],
    {},
    {"a": 1},
]


def mutate_tree(root, rng):
    """Replaces or deletes one value, anywhere."""
    slots, pending = [], [root]
    for node in pending:
        node = vars(node) if hasattr(node, "args") and not isinstance(node, type) else node
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            slots.append((node, key))
            pending.append(node[key])
    node, key = rng.choice(slots)
    if key == "args":
        node[key] = (rng.choice([*ODD, (), (1,), (5, 5), (0, 0, 0)]),)
    elif rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(ODD)


def mutate(path, rng):
    """Half the time past the checksums and the syntax, which would otherwise stop nearly everything."""
    content = path.read_bytes()
    if rng.random() < 0.5:
        path.write_bytes(mutate_bytes(content, rng))
    elif path.suffix == ".pt":
        rewrite_zip(path, lambda name, entry: mutate_bytes(entry, rng) if name == "data.pkl" else entry)
    elif path.name.endswith(".metadata"):
        with edited_metadata(path) as metadata:
            mutate_tree(metadata, rng)
    elif content.startswith(b"{"):
        with edited_json(path) as tree:
            mutate_tree(tree, rng)
    elif content[8:10] == b'{"':
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:end])
        mutate_tree(header, rng)
        write_safetensors(path, header, content[end:])
    else:
        path.write_bytes(mutate_bytes(content, rng))


FUZZED = "dcp_even dcp_six_safetensors dcp_six_zstd dcp_six_without_crcs dcp_rank_local megatron_torch_dist dcp_hf_six"
FUZZED += " hf_sharded ds_zero1_tied ds_zero3 orbax_zarr2 orbax_zarr3 orbax_ocdbt_zarr3"


@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUZZED.split())
def test_any_mutation_ends_in_a_verdict_or_a_message(name, rounds, tmp_path):
    folder, rng = copy_of(name, tmp_path), random.Random(f"{name} {rounds}")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    weights = [5 if re.search("metadata|json|zarray|model_states", path.name.lower()) else 1 for path in files]
    failed = 0
    for path in rng.choices(files, weights, k=rounds):
        content = path.read_bytes()
        mutate(path, rng)
        with suppress(UsageError):
            audit(folder)
            diff(folder, sample(name))
            report = merge(folder, tmp_path / "out")
            failed += report.exit_status == 1
            if name in ("dcp_even", "megatron_torch_dist") and report.verdict == "pass":
                assert read_tensors(tmp_path / "out") == truth(name)
        path.write_bytes(content)
    assert failed > rounds / 4


def test_with_a_seal_no_change_to_a_sealed_file_passes(tmp_path):
    folder, rng = copy_of("orbax_zarr3", tmp_path), random.Random(0)
    seal(folder)
    for name in json.loads((folder / "rankproof.seal.json").read_text())["files"]:
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(changed := mutate_bytes(content, rng))
        assert audit(folder).exit_status == (changed != content)
        (folder / name).write_bytes(content)


def test_an_empty_chunk_with_too_many_dimensions_is_a_finding(tmp_path):
    folder = copy_of("dcp_safetensors_payload", tmp_path)
    with edited_metadata(folder / ".metadata") as metadata:
        chunk = metadata["state_dict_metadata"]["model.head.bias"].state["chunks"][-1].state
        chunk["sizes"] = resized(chunk["sizes"], 0, 0, 0)
    assert [found.tensor for found in audit(folder).findings] == ["model.head.bias"]


def test_inner_chunks_without_dimensions_are_a_finding(tmp_path):
    folder = copy_of("orbax_zarr3", tmp_path)
    with edited_json(folder / "mask" / "zarr.json") as header:
        header["codecs"][0]["configuration"]["chunk_shape"] = []
    assert kinds(audit(folder)) == {"metadata"}
