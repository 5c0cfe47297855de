"""A file that changes while it is read makes every command inconclusive.

Each change is made at a fixed step of the audit, so nothing depends on timing.
"""

import os
import shutil

import pytest
from support.checkpoints import copy_of, flip, write_tensors

from rankproof.checkpoints import auditing
from rankproof.checkpoints.api import audit, merge, seal
from rankproof.checkpoints.formats import huggingface
from rankproof.units import MIB

SEAL = "rankproof.seal.json"
COMMANDS = {"audit": audit, "seal": seal, "merge": lambda folder: merge(folder, folder.parent / "out.safetensors")}
FILES = [
    ("dcp_even", "__1_0.distcp"),
    ("dcp_even", ".metadata"),
    ("dcp_hf_sharded", "shard-00002-*"),
    ("megatron_torch_dist", "common.pt"),
    ("hf_sharded", "model-00002-*"),
    ("ds_zero2", "*/*rank_1_*optim_states.pt"),
    ("orbax_zarr2", "big/1.0"),
    ("orbax_ocdbt", "ocdbt.process_0/d/9fa5*"),
    ("orbax_ocdbt", "manifest.ocdbt"),
]


def rewrite(path):
    flip(path, path.stat().st_size // 2)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def grow(path):
    os.truncate(path, path.stat().st_size + 100)


def rename_over(path):
    """With the same bytes and modification time."""
    os.replace(shutil.copy2(path, f"{path}.new"), path)


def rewrite_and_restore_the_time(path):
    before = path.stat()
    rewrite(path)
    # The clock of a file system moves in ticks, so this is repeated until one has passed.
    while (now := path.stat()).st_ctime_ns == before.st_ctime_ns or now.st_mtime_ns != before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def before_call(monkeypatch, owner, name, change, *, number=1):
    """Makes `change` just before the given call of a function."""
    original, calls = getattr(owner, name), iter(range(1, 10**9))

    def changing(*args, **kwargs):
        if next(calls) == number:
            change()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, changing)


def assert_inconclusive(report, folder, file):
    assert (report.exit_status, report.findings, report.warnings, report.counts.passed) == (3, (), (), 0), report
    assert f"{file.relative_to(folder)} changed while" in report.summary
    assert report.written is None and os.listdir(folder.parent) == [folder.name] and not (folder / SEAL).exists()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("change", [rewrite, truncate, grow, rename_over, rewrite_and_restore_the_time, os.remove])
@pytest.mark.parametrize(("name", "pattern"), FILES)
def test_a_change_between_the_headers_and_the_values(name, pattern, change, command, tmp_path, monkeypatch):
    folder = copy_of(name, tmp_path)
    (file,) = folder.glob(pattern)
    before_call(monkeypatch, auditing, "scan", lambda: change(file))
    assert_inconclusive(COMMANDS[command](folder), folder, file)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_tensor_that_would_be_half_old_and_half_new(command, tmp_path, monkeypatch):
    file = tmp_path / "model" / "model.safetensors"
    file.parent.mkdir()
    write_tensors(file, {"w": ("U8", [4 * MIB], bytes(4 * MIB))})
    os.utime(file, (0, 0))
    before_call(monkeypatch, os, "preadv", lambda: flip(file, 3 * MIB), number=3)
    assert_inconclusive(COMMANDS[command](file.parent), file.parent, file)


@pytest.mark.parametrize("change", [truncate, rename_over, os.remove])
def test_a_change_to_a_file_that_has_been_listed_and_not_yet_opened(change, tmp_path, monkeypatch):
    folder = copy_of("hf_sharded", tmp_path)
    file = folder / "model-00004-of-00004.safetensors"
    before_call(monkeypatch, huggingface, "read_header", lambda: change(file))
    assert_inconclusive(audit(folder), folder, file)


@pytest.mark.parametrize(("name", "pattern"), [entry for entry in FILES if entry[0] != "orbax_ocdbt"])
def test_a_missing_file_that_arrives_is_no_finding(name, pattern, tmp_path, monkeypatch):
    folder = copy_of(name, tmp_path)
    (file,) = folder.glob(pattern)
    content = file.read_bytes()
    file.unlink()
    assert audit(folder).verdict == "fail"
    before_call(monkeypatch, auditing, "scan", lambda: file.write_bytes(content))
    assert_inconclusive(audit(folder), folder, file)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["dcp_even", "hf_sharded", "ds_zero2", "orbax_ocdbt"])
def test_other_files_in_the_folder_may_change(name, command, tmp_path, monkeypatch):
    folder = copy_of(name, tmp_path)
    (folder / "train.log").write_text("step 1")
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # Then the draft of a seal is such a file too.
    before_call(monkeypatch, auditing, "scan", lambda: (grow(folder / "train.log"), (folder / "notes").touch()))
    assert COMMANDS[command](folder).verdict == "pass"


def test_a_seal_that_is_replaced_does_not_fail_the_files(tmp_path, monkeypatch):
    folder = copy_of("ds_zero2", tmp_path)
    seal(folder)
    before_call(monkeypatch, auditing, "scan", lambda: rename_over(folder / SEAL))
    assert f"{SEAL} changed while" in audit(folder / "global_step1").summary
