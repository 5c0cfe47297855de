import random
import shutil
import struct
from contextlib import suppress

import pytest
from support.checkpoints import SAMPLES, blamed, cut, exchange, flip, kinds, overwrite
from support.mutation import mutate_bytes

from rankproof import UsageError
from rankproof.checkpoints.api import audit, diff, merge

GGUF = SAMPLES / "gguf"
SPLITS = [f"tiny-{number:05}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def one(tmp_path):
    return shutil.copyfile(GGUF / "gguf_one" / "tiny.gguf", tmp_path / "tiny.gguf")


@pytest.fixture
def split(tmp_path):
    return shutil.copytree(GGUF / "gguf_split", tmp_path / "split")


def set_number(path, key, number):
    overwrite(path, path.read_bytes().index(key) + len(key) + 4, struct.pack("<H", number))


def test_one_file_and_its_splits_pass_and_hold_the_same_tensors(one, split, tmp_path):
    for path in (one, split, split / SPLITS[1], shutil.copyfile(one, tmp_path / "sha256-of-a-blob")):
        assert (audit(path, strict=True).verdict, audit(path).tensors) == ("pass", 5)
    assert diff(GGUF / "gguf_one", split).counts.passed == 5
    assert diff(split, GGUF / "plain.safetensors", exclude=["blk.0.attn_q", "blk.1.attn_q"]).verdict == "pass"
    with pytest.raises(UsageError, match="no type for Q8_0"):
        merge(split, tmp_path / "out")


def test_a_changed_quantized_block_is_a_difference(one):
    flip(one, one.stat().st_size - 40)
    assert [found.tensor for found in diff(GGUF / "gguf_one", one).findings] == ["blk.1.attn_q.weight"]


def test_a_file_cut_anywhere_before_its_padding_is_truncated(one):
    content = one.read_bytes()
    for length in range(0, len(content) - 32, 7):
        one.write_bytes(content[:length])
        assert kinds(audit(one)) == {"truncated"}, length
    one.write_bytes(content + bytes(32))
    assert kinds(audit(one)) == {"extra-bytes"}


def test_a_nan_warns_and_a_lost_layer_fails(one):
    values = (GGUF / "plain.safetensors").read_bytes()[-404:-400]
    overwrite(one, one.read_bytes().index(values), struct.pack("<f", float("nan")))
    assert [(found.kind, found.tensor) for found in audit(one).warnings] == [("non-finite", "token_embd.weight")]
    set_number(one, b"llama.block_count", 3)
    assert [(found.kind, found.tensor) for found in audit(one).findings] == [("missing", "blk.2")]


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda folder: (folder / SPLITS[0]).unlink(), [("missing", SPLITS[0])]),
        (lambda folder: (folder / SPLITS[2]).unlink(), [("missing", SPLITS[2])]),
        (lambda folder: cut(folder / SPLITS[1], 0.8), [("truncated", SPLITS[1])]),
        (
            lambda folder: exchange(*(folder / name for name in SPLITS[1:])),
            [("misplaced", name) for name in SPLITS[1:]],
        ),
        (lambda folder: set_number(folder / SPLITS[1], b"split.tensors.count", 6), [("gap", SPLITS[1])]),
    ],
)
def test_damage_to_a_series_of_splits_is_named(damage, expected, split):
    damage(split)
    assert blamed(audit(split)) == expected


def test_a_later_version_is_refused_and_not_called_damaged(one):
    overwrite(one, 4, b"\4")
    with pytest.raises(UsageError, match=r"cannot read tiny\.gguf: it is GGUF of version 4"):
        audit(one)


@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_any_mutation_ends_in_a_verdict_or_a_message(rounds, split):
    rng, failed = random.Random(rounds), 0
    for path in rng.choices(sorted(split.iterdir()), k=rounds):
        content = path.read_bytes()
        path.write_bytes(mutate_bytes(content, rng))
        with suppress(UsageError):
            failed += audit(split).verdict == "fail"
            diff(split, GGUF / "gguf_one")
        path.write_bytes(content)
    assert failed > rounds / 4
