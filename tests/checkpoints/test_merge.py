import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import tracemalloc
from itertools import pairwise, product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import (
    copy_of,
    flip,
    read_tensors,
    sample,
    split_safetensors,
    truth,
    write_shard,
    write_tensors,
)

from rankproof import UsageError
from rankproof.checkpoints.api import audit, merge
from rankproof.checkpoints.description import Shard
from rankproof.checkpoints.dtypes import BY_NAME, count_non_finite
from rankproof.checkpoints.stream.blocks import pieces, reach


def write_grid(folder, full, cuts):
    edges = [list(pairwise(sorted({0, size, *axis}))) for size, axis in zip(full.shape, cuts, strict=True)]
    for rank, box in enumerate(product(*edges), 1):
        write_shard(folder, rank, {"w": ([start for start, _ in box], full[tuple(slice(*edge) for edge in box)])})


@given(st.data())
def test_a_tensor_cut_along_any_axes_merges_bit_for_bit(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    cuts = [data.draw(st.lists(st.integers(0, size), max_size=2)) for size in shape]
    folder, full = tmp_path_factory.mktemp("grid"), np.arange(prod(shape), dtype=np.float32).reshape(shape)
    write_grid(folder, full, cuts)
    assert merge(folder, folder / "out").verdict == "pass"
    assert read_tensors(folder / "out") == {"w": ("F32", shape, full.tobytes())}


@pytest.mark.parametrize(
    ("shape", "cuts"),
    [
        ((3000, 333), ([1001], [])),
        ((300, 3001), ([], [1, 1500])),
        ((300_001, 3), ([], [1])),
        ((2, 700_001), ([], [300_000])),
        ((7, 4001, 50), ([3], [7], [49])),
    ],
)
def test_shards_of_several_blocks_merge_bit_for_bit(shape, cuts, tmp_path):
    full = np.arange(prod(shape), dtype=np.float32).reshape(shape)
    write_grid(tmp_path, full, cuts)
    merge(tmp_path, tmp_path / "out")
    assert read_tensors(tmp_path / "out")["w"][2] == full.tobytes()


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), max_size=4), st.integers(0, 9), st.integers(1, 40))
def test_the_pieces_of_all_blocks_hold_each_element_once_whatever_the_strides(axes, first, block):
    sizes, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    shard = Shard((0,) * len(axes), sizes, "file", None, first, strides)
    storage = np.arange(reach(shard), dtype=np.int32)
    found, times = np.zeros(sizes, np.int32), np.zeros(sizes, int)
    for low in range(0, len(storage), block):
        for corner, part in pieces(shard, storage[low : low + block].view("V4"), low):
            box = tuple(slice(at, at + size) for at, size in zip(corner, part.shape, strict=True))
            found[box] = part.view(np.int32)
            times[box] += 1
    assert (times == 1).all()
    assert (found == np.lib.stride_tricks.as_strided(storage[first:], sizes, [4 * stride for stride in strides])).all()


@pytest.mark.parametrize("name", [name for name, dtype in BY_NAME.items() if dtype.is_float and dtype.size <= 2])
def test_the_bits_tell_the_same_non_finite_values_as_the_types_own_library(name):
    import ml_dtypes

    size = BY_NAME[name].size
    patterns = np.arange(256**size).astype(f"u{size}")
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(patterns.view(getattr(ml_dtypes, name, np.float16)))
    assert count_non_finite(BY_NAME[name], patterns[finite].view(f"V{size}")) == 0
    assert count_non_finite(BY_NAME[name], patterns.view(f"V{size}")) == np.count_nonzero(~finite)


def test_each_byte_is_read_once(tmp_path, monkeypatch):
    read = []
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda *args: read.append(args[1]) or pread(*args))
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(len(args[1][0])) or preadv(*args))
    merge(sample("dcp_even"), tmp_path / "out")
    assert 0 <= sum(read) - sum(path.stat().st_size for path in sample("dcp_even").iterdir()) < 100


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    write_tensors(tmp_path / "model.safetensors", {"w": ("F32", [1 << 24], bytes(1 << 26))})
    tracemalloc.start()
    try:
        assert merge(tmp_path, tmp_path / "out").verdict == "pass"
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture(params=["unnamed", "named"])
def older(request, tmp_path, monkeypatch):
    """An earlier output, which must still be all that its folder holds. Not every system has unnamed files."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "out").mkdir()
    path = tmp_path / "out" / "model.safetensors"
    path.write_bytes(b"older")
    return path


def is_untouched(older):
    return os.listdir(older.parent) == [older.name] and older.read_bytes() == b"older"


def test_a_pass_replaces_the_older_file(older):
    assert merge(sample("ds_zero3"), older).written == str(older)
    assert (os.listdir(older.parent), read_tensors(older)) == ([older.name], truth("ds_zero3"))


def test_the_data_is_on_the_disk_before_the_name_and_the_name_before_the_end(older, monkeypatch):
    synced = []

    def note(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), older.read_bytes() == b"older"))

    monkeypatch.setattr(os, "fsync", note)
    merge(sample("dcp_even"), older)
    assert synced == [(False, True), (True, False)]


def test_a_disk_that_fails_only_when_it_is_waited_for_leaves_the_older_file(older, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UsageError, match="Input/output error"):
        merge(sample("dcp_even"), older)
    assert is_untouched(older)


@pytest.mark.parametrize(
    ("stored", "kept"),
    [({"format": "mlx", "note": "4 bits"}, {"format": "mlx", "note": "4 bits"}), (None, {"format": "pt"})],
)
def test_the_headers_metadata_is_kept(stored, kept, tmp_path):
    write_tensors(tmp_path / "model.safetensors", {"w": ("F32", [1], bytes(4))}, stored)
    merge(tmp_path, tmp_path / "out")
    assert split_safetensors(tmp_path / "out")[0]["__metadata__"] == kept


def test_damage_found_last_leaves_the_older_file(older, tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    flip(folder / "__3_0.distcp", 8000)
    assert merge(folder, older).exit_status == 1
    assert is_untouched(older)


def test_a_disk_that_fills_leaves_the_older_file(older, monkeypatch):
    def fill(descriptor, content, at, write=os.pwrite):
        if at > 5000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, content[:100], at)

    monkeypatch.setattr(os, "pwrite", fill)
    with pytest.raises(UsageError, match=r"cannot write .*No space left"):
        merge(sample("dcp_even"), older)
    assert is_untouched(older)


def test_a_size_limit_or_a_kill_leaves_the_older_file(tmp_path):
    older = tmp_path / "model.safetensors"
    older.write_bytes(b"older")
    limited = subprocess.run(
        [sys.executable, "-m", "rankproof", "merge", sample("dcp_even"), older],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (limited.returncode, limited.stderr) == (2, f"rankproof: cannot write {older}: File too large\n")
    code = "import os, sys; from rankproof.checkpoints.api import merge\n"
    code += "os.pwrite = lambda *_: os.kill(os.getpid(), 9); merge(*sys.argv[1:])"
    assert subprocess.run([sys.executable, "-c", code, sample("dcp_even"), older]).returncode == -signal.SIGKILL
    assert is_untouched(older) if sys.platform == "linux" else older.read_bytes() == b"older"


def test_an_output_that_would_harm_the_checkpoint_or_cannot_be_written_is_refused(tmp_path):
    model, shards = copy_of("hf_sharded", tmp_path), copy_of("dcp_hf_sharded", tmp_path)
    for folder, out, reason in [
        (model, model / "model-00001-of-00004.safetensors", "a file of the checkpoint itself"),
        (shards, shards / "merged.safetensors", "one more shard"),
        (model, tmp_path, "it is a folder"),
        (model, tmp_path / "absent" / "out.safetensors", "there is no folder"),
    ]:
        with pytest.raises(UsageError, match=reason):
            merge(folder, out)
        assert audit(folder).verdict == "pass"


def test_several_unrelated_files_are_all_audited_but_one_must_be_chosen_to_merge(tmp_path):
    for name in ("vae", "unet"):
        write_tensors(tmp_path / f"{name}.safetensors", {"w": ("F4", [3, 2], name[:3].encode())})
    assert audit(tmp_path).counts.passed == 2
    with pytest.raises(UsageError, match="several sets of weights"):
        merge(tmp_path, tmp_path / "out")
    merge(tmp_path / "vae.safetensors", tmp_path / "out")
    assert read_tensors(tmp_path / "out") == {"w": ("F4", [3, 2], b"vae")}
