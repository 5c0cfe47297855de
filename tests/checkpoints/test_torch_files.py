"""Whatever `torch.save` wrote: under any name, nested, in the old layout, or a file for each rank."""

import argparse
import collections
import random
import shutil
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import blamed, copy_of, cut, exchange, flip, kinds, read_tensors, rewrite_zip, sample, truth
from support.mutation import mutate_bytes

from rankproof import UsageError
from rankproof.checkpoints.api import audit, diff, merge

LAYOUTS = {"zip": {}, "protocol 5": {"pickle_protocol": 5}, "before 1.6": {"_use_new_zipfile_serialization": False}}


def merged(path):
    report = merge(path, path.parent / "out.safetensors")
    assert report.verdict == "pass", report
    return load_file(path.parent / "out.safetensors")


def assert_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert all(torch.equal(tensors[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["model.pt", "last.ckpt", "no ending", "weights.json"])
def test_nested_state_is_named_by_its_keys_whatever_the_file_is_called(name, layout, tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    state = {
        "model": collections.OrderedDict(w=matrix, turned=matrix.T[1:], half=torch.ones(2, dtype=torch.bfloat16)),
        "optimizers": [{"state": {0: {"step": torch.tensor(3.0)}}}],
        "args": argparse.Namespace(mean=torch.zeros(2), names={"a"}, raw=b"\xff"),
    }
    state["itself"] = state
    torch.save(state, tmp_path / name, **LAYOUTS[layout])
    expected = {f"model.{key}": tensor for key, tensor in state["model"].items()}
    assert_same(
        merged(tmp_path / name),
        expected | {"optimizers.0.state.0.step": torch.tensor(3.0), "args.mean": torch.zeros(2)},
    )
    cut(tmp_path / name, 0.98)
    assert kinds(audit(tmp_path / name)) == {"truncated"}


def test_a_pickled_module_gives_its_state_dict_with_tied_layers_under_each_name(tmp_path):
    tied = torch.nn.Linear(2, 2)
    module = torch.nn.Sequential(tied, torch.nn.BatchNorm1d(2), tied)
    torch.save(module, tmp_path / "model.pth")
    assert_same(merged(tmp_path / "model.pth"), module.state_dict())


def test_state_that_doubles_at_every_level_is_quick_if_barren_and_else_beyond_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("rankproof.checkpoints.limits.PICKLE_STACK", 1000)
    for leaf, verdict in (("text", "pass"), (torch.ones(2), "inconclusive")):
        tree = [leaf]
        for _ in range(60):
            tree = [tree, tree]
        torch.save({"w": torch.ones(2), "tree": tree}, tmp_path / "model.pt")
        assert audit(tmp_path / "model.pt").verdict == verdict


def test_meta_tensors_fail_and_sparse_ones_are_counted_as_unchecked(tmp_path):
    torch.save({"w": torch.ones(2), "lazy": torch.ones(2, device="meta")}, tmp_path / "meta.pt")
    assert kinds(audit(tmp_path / "meta.pt")) == {"empty"}
    torch.save({"w": torch.ones(2), "sparse": torch.eye(2).to_sparse()}, tmp_path / "sparse.pt")
    assert (audit(tmp_path / "sparse.pt").verdict, audit(tmp_path / "sparse.pt").counts.unsupported) == ("pass", 1)
    with pytest.raises(UsageError, match="sparse: not plain arrays"):
        merge(tmp_path / "sparse.pt", tmp_path / "out")


@pytest.mark.parametrize("name", ["ranks_dtensor", "ranks_sharded"])
def test_one_ranks_file_of_sharded_tensors_brings_in_the_others(name, tmp_path):
    folder = copy_of(name, tmp_path)
    assert merge(folder / "model_rank_2.pt", tmp_path / "out").files == 4
    assert read_tensors(tmp_path / "out") == truth(name)
    (folder / "model_rank_3.pt").unlink()
    assert kinds(audit(folder)) == {"gap"}
    (folder / "model_rank_1.pt").unlink()
    assert blamed(audit(folder)) == [("missing", "model_rank_1.pt")]


@pytest.mark.parametrize(
    ("pattern", "first"),
    [("consolidated.{:02}.pth", 0), ("model_world_size_4_rank_{}.pt", 0), ("part-{:05}-of-00004.pt", 1)],
)
def test_plain_files_of_each_rank_are_checked_as_a_set(pattern, first, tmp_path):
    files = [tmp_path / pattern.format(first + rank) for rank in range(4)]
    for rank, file in enumerate(files):
        torch.save({"w": torch.full((300,), float(rank))}, file)
    assert (audit(tmp_path, strict=True).verdict, audit(tmp_path).tensors) == ("pass", 4)
    with pytest.raises(UsageError, match="nothing says how"):
        diff(tmp_path, tmp_path)
    flip(files[3], 1000)
    files[1].unlink()
    assert blamed(audit(tmp_path)) == [("missing", files[1].name), ("bit-flip", files[3].name)]


def test_a_ranks_file_from_another_rank_or_step_is_named(tmp_path):
    files = [tmp_path / f"rank{rank}.pt" for rank in range(3)]
    for file in files:
        torch.save({"w": torch.ones(2), "step": 7}, file)
    exchange(files[0], files[1])
    assert blamed(audit(tmp_path)) == [("misplaced", "rank0.pt"), ("misplaced", "rank1.pt")]
    exchange(files[0], files[1])
    torch.save({"w": torch.ones(2), "step": 6}, files[2])
    assert blamed(audit(tmp_path)) == [("stale", "rank2.pt")]
    for file, step in zip(files, (4.0, 5.0, 5.0), strict=True):
        torch.save({"state": {0: {"step": torch.tensor(step)}}}, file)
    assert blamed(audit(tmp_path)) == [("stale", "rank0.pt")]


@pytest.mark.parametrize("rounds", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["nested", "before 1.6", "ranks_dtensor", "ranks_sharded"])
def test_any_mutation_ends_in_a_verdict_or_a_message(kind, rounds, tmp_path):
    folder, rng = tmp_path / "saved", random.Random(f"{kind} {rounds}")
    if kind.startswith("ranks"):
        shutil.move(copy_of(kind, tmp_path), folder)
    else:
        folder.mkdir()
        state = {"module": torch.nn.Linear(2, 2), "steps": [torch.tensor(1)], "step": 1}
        torch.save(state, folder / "model.pt", **LAYOUTS.get(kind, {}))
    failed = 0
    for path in rng.choices(sorted(folder.iterdir()), k=rounds):
        content = path.read_bytes()
        if kind in LAYOUTS:
            path.write_bytes(mutate_bytes(content, rng))
        else:  # Past the CRC, which would otherwise stop everything.
            rewrite_zip(path, lambda name, entry: mutate_bytes(entry, rng) if name == "data.pkl" else entry)
        with suppress(UsageError):
            failed += audit(folder).verdict == "fail"
            diff(folder, folder)
        path.write_bytes(content)
    assert failed > rounds / 4


def test_a_rank_in_a_name_fails_nothing_by_itself(tmp_path):
    for name in ("lora_rank8.pt", "lora_rank16.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert audit(tmp_path, strict=True).verdict == "pass"
    torch.save({"w": torch.ones(2)}, tmp_path / "model_rank_3.pt")
    assert (audit(tmp_path).verdict, [found.file for found in audit(tmp_path).warnings]) == (
        "pass",
        ["model_rank_0.pt"],
    )


def test_a_tensor_that_cannot_be_read_hides_no_empty_weight(tmp_path):
    torch.save({"a.weight": torch.zeros(0), "sparse": torch.eye(2).to_sparse()}, tmp_path / "pytorch_model.bin")
    assert kinds(audit(tmp_path)) == {"empty"}


def test_sharded_tensors_in_a_folder_for_each_rank_are_counted_as_unchecked(tmp_path):
    for rank, file in enumerate(sorted(sample("ranks_sharded").iterdir())):
        (tmp_path / f"rank{rank}").mkdir()
        shutil.copy(file, tmp_path / f"rank{rank}" / "model.pt")
    assert (audit(tmp_path).verdict, audit(tmp_path).counts.unsupported) == ("inconclusive", 4)


@pytest.mark.parametrize(("ranks", "verdict"), [(range(4, 8), "pass"), (range(1, 4), "fail"), ((0, 2, 5, 7), "fail")])
def test_a_second_hosts_share_of_the_ranks_only_warns(ranks, verdict, tmp_path):
    for name in ("model.pt", *(f"rng_state_{rank}.pth" for rank in ranks)):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    report = audit(tmp_path)
    assert (report.verdict, {found.kind for found in (*report.findings, *report.warnings)}) == (verdict, {"missing"})


@pytest.mark.parametrize(("stem", "verdict"), [("dataloader", "pass"), ("optimizer", "fail")])
def test_only_data_loaders_may_count_other_steps_than_their_peers(stem, verdict, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt")
    for rank in range(2):
        torch.save({"iteration": 100 + rank}, tmp_path / f"{stem}_rank{rank}.pt")
    report = audit(tmp_path)
    assert (report.verdict, [found.kind for found in (*report.findings, *report.warnings)]) == (verdict, ["stale"])


def test_a_selection_that_gives_two_tensors_one_name_is_refused(tmp_path):
    torch.save({"a": torch.ones(2), "aa": torch.ones(2)}, file := tmp_path / "model.pt")
    torch.save({"a": torch.zeros(2), "aa": torch.ones(2)}, other := tmp_path / "other.pt")
    assert diff(file, other).verdict == "fail"
    torch.save({"a": torch.ones(2)}, other)
    with pytest.raises(UsageError, match="one name"):
        diff(file, other, select="a")
