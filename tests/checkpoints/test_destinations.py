"""No output replaces a file of the model that is read, under any of its names."""

import errno
import os
import shutil

import pytest
from support.checkpoints import copy_of, edited_json, read_tensors, sample, truth
from support.command import rankproof

from rankproof import UsageError
from rankproof.checkpoints.api import audit, merge, seal
from rankproof.progress import Progress

SEAL, INDEX = "rankproof.seal.json", "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00004.safetensors" for number in (1, 2))


class NoWork(Progress):
    def update(self, label, done, total):
        raise AssertionError(f"the work began: {label}")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("hf_sharded", ""),
        ("hf_sharded", FIRST),
        ("hf_sharded", INDEX),
        ("dcp_even", ""),
        ("dcp_hf_sharded", ""),
        ("dcp_safetensors_payload", ""),
        ("megatron_torch_dist", ""),
        ("ds_zero2", ""),
        ("ds_zero2", "global_step1"),
        ("orbax_ocdbt", ""),
        ("orbax_manager", "state"),
    ],
)
def test_merge_refuses_every_file_of_the_model_before_any_work(name, given, link, tmp_path):
    folder = copy_of(name, tmp_path)
    seal(folder)
    before = contents(folder)
    for number, file in enumerate(file for file, content in before.items() if content):
        out = tmp_path / f"{number}.safetensors" if link else file
        if link:
            link(file, out)
        with pytest.raises(UsageError, match="a file of the checkpoint itself"):
            merge(folder / given, out, progress=NoWork())
    assert contents(folder) == before


def test_the_command_refuses_what_a_glob_of_two_shards_gives(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    assert rankproof("merge", folder / FIRST, folder / SECOND).status == 2
    assert contents(folder)[folder / SECOND] == (sample("hf_sharded") / SECOND).read_bytes()


def test_a_shard_under_any_name_is_known_by_the_index_even_from_a_link_to_its_sibling(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    odd = (folder / SECOND).rename(folder / "odd.safetensors")
    with edited_json(folder / INDEX) as index:
        index["weight_map"] = {name: odd.name if file == SECOND else file for name, file in index["weight_map"].items()}
    (tmp_path / "link.safetensors").symlink_to(folder / FIRST)
    for path in (folder / FIRST, tmp_path / "link.safetensors"):
        with pytest.raises(UsageError, match="a file of the checkpoint itself"):
            merge(path, odd)


@pytest.mark.parametrize("out", ["merged.safetensors", "merged", "export/model.safetensors"])
def test_an_earlier_output_in_the_checkpoints_folder_is_replaced(out, tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    (folder / "export").mkdir()
    assert [merge(folder, folder / out).verdict for _ in range(2)] == ["pass", "pass"]
    assert read_tensors(folder / out) == truth("dcp_even")


def test_one_shard_is_not_merged_into_a_file_that_would_hide_the_whole_model(tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    with pytest.raises(UsageError, match="take it for the whole model"):
        merge(folder / FIRST, folder / "model.safetensors")
    assert merge(folder / INDEX, folder / "model.safetensors").verdict == "pass"


def test_merge_does_not_take_the_name_of_the_seal(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    with pytest.raises(UsageError, match="the checkpoint's seal"):
        merge(folder, folder / SEAL)


@pytest.mark.parametrize("name", ["dcp_even", "hf_sharded"])
def test_merge_does_not_add_weights_to_a_sealed_folder(name, tmp_path):
    folder = copy_of(name, tmp_path)
    seal(folder)
    with pytest.raises(UsageError, match="would break the folder's seal"):
        merge(folder, folder / "model.safetensors")


@pytest.mark.parametrize("file", [FIRST, "config.json"])
def test_seal_refuses_to_replace_the_target_of_one_of_the_models_links(file, tmp_path):
    folder = copy_of("hf_sharded", tmp_path)
    (folder / file).rename(folder / SEAL)
    (folder / file).symlink_to(SEAL)
    before = contents(folder)
    with pytest.raises(UsageError, match="a file of the checkpoint itself"):
        seal(folder, replace=True, progress=NoWork())
    assert contents(folder) == before


def test_seal_refuses_a_folder_in_its_place_before_any_work(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    (folder / SEAL).mkdir()
    with pytest.raises(UsageError, match="it is a folder"):
        seal(folder, progress=NoWork())


def test_a_steps_own_seal_can_be_replaced(tmp_path):
    step = copy_of("ds_zero2", tmp_path) / "global_step1"
    assert [seal(step, replace=True).verdict for _ in range(2)] == ["pass", "pass"]


@pytest.mark.parametrize("call", ["pwrite", "link", "replace"])
@pytest.mark.parametrize("command", [lambda folder: seal(folder, replace=True), lambda f: merge(f, f.parent / "out")])
def test_a_full_disk_is_one_message_and_leaves_what_was_there(command, call, tmp_path, monkeypatch):
    def fill(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if call == "link" and not hasattr(os, "O_TMPFILE"):
        pytest.skip("only an unnamed draft is linked")
    folder = copy_of("dcp_even", tmp_path)
    seal(folder)
    shutil.copy(folder / SEAL, tmp_path / "out")
    before = contents(tmp_path)
    monkeypatch.setattr(os, call, fill)
    with pytest.raises(UsageError, match=r"^cannot write .*: No space left on device$"):
        command(folder)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("wrong", [None, 3, b"bytes", ["a"], "nul\0"])
def test_an_argument_of_the_wrong_type_is_bad_usage_and_is_named(wrong, tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    calls = [
        ("path", lambda: audit(wrong)),
        ("path", lambda: merge(wrong, tmp_path / "out")),
        ("out", lambda: merge(folder, wrong)),
        ("path", lambda: seal(wrong)),
        ("replace", lambda: seal(folder, replace=wrong)),
        ("progress", lambda: audit(folder, progress=wrong or Progress)),
        ("progress", lambda: merge(folder, tmp_path / "out", progress=wrong or print)),
        ("progress", lambda: seal(folder, progress=wrong or False)),
    ]
    for name, call in calls:
        with pytest.raises(UsageError, match=f"^{name} must be"):
            call()
