"""Each explanation is planted with numpy. It must be named, and no longer once a single bit contradicts it."""

import shutil
import tempfile
import tracemalloc
from itertools import count, pairwise, product
from math import prod

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import (
    SAMPLES,
    SOUND,
    copy_of,
    flip,
    sample,
    truth,
    write_arrays,
    write_shard,
    write_tensors,
)
from support.command import rankproof as run

import rankproof
from rankproof.aggregate.cover import Box
from rankproof.checkpoints.description import Record, Shard, Tensor
from rankproof.checkpoints.diff import compare, stored
from rankproof.checkpoints.dtypes import BY_NAME
from rankproof.checkpoints.folder import Folder
from rankproof.progress import Progress

BFLOAT16 = ml_dtypes.bfloat16


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


W, OTHER = random(48, 24), random(48, 24, seed=1)


@pytest.fixture
def save(tmp_path):
    """Saves one array or several: in one file, or cut at the given edges of each axis into one file per rank."""
    numbers = count()

    def save(arrays, *cuts):
        arrays = arrays if isinstance(arrays, dict) else {"w": arrays}
        (folder := tmp_path / str(next(numbers))).mkdir()
        if not cuts:
            write_arrays(folder / "model.safetensors", arrays)
            return folder
        (full,) = arrays.values()
        edges = [list(pairwise(sorted({0, size, *axis}))) for size, axis in zip(full.shape, cuts, strict=True)]
        for rank, box in enumerate(product(*edges), 1):
            write_shard(folder, rank, {"w": ([start for start, _ in box], full[tuple(slice(*edge) for edge in box)])})
        return folder

    return save


@pytest.fixture(params=["one tile", "many tiles"])
def tiles(request, monkeypatch):
    if request.param == "many tiles":
        monkeypatch.setattr(compare, "TILE", 300)
        monkeypatch.setattr(compare, "_WORKING_SET", 70)
        monkeypatch.setattr(stored, "_KEPT", 0)


def only_finding(*paths, **options):
    report = rankproof.diff(*paths, **options)
    assert report.exit_status == 1
    (found,) = report.findings
    return found


def kinds_by_name(*paths, **options):
    return {found.tensor: (found.kind, found.other) for found in rankproof.diff(*paths, **options).findings}


def put(array, where, values):
    changed = array.copy()
    changed[where] = values
    return changed


def spoiled(array, at=-2):
    """With the lowest bit of one element flipped."""
    changed = array.copy(order="C")
    changed.reshape(-1).view(f"u{array.itemsize}")[at] ^= 1
    return changed


def rejoined(array, ranks, cut, join, order=None, split=np.array_split):
    shards = split(array, ranks, cut)
    return np.concatenate([shards[rank] for rank in order or range(ranks)], join)


@pytest.mark.parametrize("name", SOUND)
def test_every_writers_checkpoint_equals_its_full_tensors_and_no_other(name, tmp_path, tiles):
    report = rankproof.diff(sample(name), SAMPLES / "sound" / f"{name}.truth.safetensors")
    tensors = truth(name)
    assert (report.verdict, report.counts.passed) == ("pass", len(tensors))
    largest = max(tensors, key=lambda name: len(tensors[name][2]))
    dtype, shape, content = tensors[largest]
    tensors[largest] = dtype, shape, content[:-1] + bytes([content[-1] ^ 1])
    write_tensors(tmp_path / "model.safetensors", tensors)
    found = only_finding(tmp_path, sample(name))
    assert (found.tensor, found.kind, found.deviation.differing) == (largest, "unexplained", 1)
    assert found.deviation.first == tuple(size - 1 for size in shape)


@given(st.data())
def test_any_box_is_read_from_a_shard_of_any_strides(tmp_path_factory, data):
    axes = data.draw(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), min_size=1, max_size=4))
    sizes, strides = (tuple(column) for column in zip(*axes, strict=True))
    storage, folder = np.arange(600, dtype=np.int32), tmp_path_factory.mktemp("strides")
    (folder / "file").write_bytes(bytes(5) + storage.tobytes())
    shard = Shard((0,) * len(sizes), sizes, "file", Record("file", 5, storage.nbytes), 3, strides)
    offsets = tuple(data.draw(st.integers(0, size - 1)) for size in sizes)
    box = Box(offsets, tuple(data.draw(st.integers(1, size - at)) for size, at in zip(sizes, offsets, strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_KEPT": 0, "_NEAR": data.draw(st.integers(0, 60)), "_WINDOW": 64}.items():
            patch.setattr(stored, name, value)
        source = stored.TensorSource(Folder(folder, Progress()))
        read = stored.StoredView(source, Tensor("w", BY_NAME["int32"], sizes, (shard,))).read(box)
    full = np.lib.stride_tricks.as_strided(storage[3:], sizes, [4 * stride for stride in strides])
    wanted = full[tuple(slice(at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))]
    assert np.array_equal(read.view(np.int32), wanted)


@given(st.data())
def test_where_and_how_much_are_what_numpy_says_whatever_the_two_shardings(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    a = random(*shape)
    places = sorted(data.draw(st.sets(st.integers(0, prod(shape) - 1), max_size=9)))
    b = a.copy()
    b.flat[places] = random(len(places), seed=1)
    folders = [tmp_path_factory.mktemp("grid") for _ in "ab"]
    for folder, full in zip(folders, (a, b), strict=True):
        edges = [pairwise(sorted({0, size, data.draw(st.integers(0, size))})) for size in shape]
        for rank, box in enumerate(product(*edges), 1):
            write_shard(folder, rank, {"w": ([start for start, _ in box], full[tuple(slice(*edge) for edge in box)])})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "TILE", data.draw(st.integers(4, 40)))
        patch.setattr(stored, "_KEPT", 0)
        report = rankproof.diff(*folders)
    assert report.exit_status == bool(places)
    if places:
        deviation, where, gap = report.findings[0].deviation, np.argwhere(a != b), np.abs(np.float64(a) - b)
        assert (deviation.differing, deviation.first) == (len(places), tuple(where[0]))
        assert deviation.range == f"[{', '.join(f'{axis.min()}:{axis.max() + 1}' for axis in where.T)}]"
        assert deviation.largest == gap.max() == gap[deviation.largest_at]
        assert deviation.relative == pytest.approx(np.linalg.norm(gap) / np.linalg.norm(a[a != b]))


TRUNCATED = (W.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
SQUARE, CUBE, UNEVEN = random(24, 24), random(4, 6, 8), random(23, 10)
PLANTED = {
    "to bfloat16": (W, W.astype(BFLOAT16), "cast", "B is A cast from float32 to bfloat16"),
    "from float32": (W.astype(np.float16), W, "cast", "A is B cast from float32 to float16"),
    "between halves": (W.astype(np.float16), W.astype(np.float16).astype(BFLOAT16), "cast", "float16 to bfloat16"),
    "to float8": (W, W.astype(ml_dtypes.float8_e4m3fn), "cast", "to float8_e4m3fn"),
    "integers": (np.arange(99), np.arange(99, dtype=np.int32), "cast", "the very same numbers"),
    "round trip": (W, np.float32(W.astype(BFLOAT16)), "cast", "B is A cast to bfloat16 and back"),
    "relabelled": (W.astype(BFLOAT16), W.astype(BFLOAT16).view(np.float16), "dtype", "the same bytes"),
    "transposed": (W, W.T, "transposed", "B is A transposed"),
    "square": (SQUARE, SQUARE.T, "transposed", "B is A transposed"),
    "permuted": (CUBE, CUBE.transpose(2, 0, 1), "transposed", "(2, 0, 1)"),
    "transposed and cast": (W, W.T.astype(BFLOAT16), "transposed", "cast to bfloat16"),
    "reshaped": (W, W.reshape(24, 48), "reshaped", "same order"),
    "padded": (W, np.pad(W, ((0, 16), (0, 0))), "resized", "A is B[0:48, 0:24]"),
    "rows in another order": (W, rejoined(W, 4, 0, 0, [0, 2, 1, 3]), "reordered", "the order 0, 2, 1, 3"),
    "columns reordered": (W, rejoined(W, 3, 1, 1, [2, 0, 1]), "reordered", "axis 1, and joined in the order 2, 0, 1"),
    "uneven in another order": (UNEVEN, rejoined(UNEVEN, 4, 0, 0, [3, 1, 0, 2]), "reordered", "B is A cut into 4"),
    "uneven, the other way": (rejoined(UNEVEN, 4, 0, 0, [3, 1, 0, 2]), UNEVEN, "reordered", "A is B cut into 4"),
    "reordered and cast": (W, rejoined(W, 2, 0, 0, [1, 0]).astype(BFLOAT16), "reordered", "order 1, 0"),
    "columns as rows": (W, rejoined(W, 4, 1, 0), "wrong-axis", "4 shards along axis 1, and joined along axis 0"),
    "rows as columns": (W, rejoined(W, 3, 0, 1), "wrong-axis", "3 shards along axis 0, and joined along axis 1"),
    "to the transposed shape": (W, rejoined(W, 2, 0, 1), "wrong-axis", "joined along axis 1"),
    "stacked": (W, np.stack(np.split(W, 4, 1)), "wrong-axis", "a new first axis"),
    "gathered flat": (W, rejoined(W, 4, 1, 0).reshape(W.shape), "wrong-axis", "along axis 0, then reshaped"),
    "rows as columns, reshaped": (W, rejoined(W, 4, 0, 1).reshape(W.shape), "wrong-axis", "then reshaped"),
    "zero rows": (W, put(W, np.s_[24:36], 0), "zeroed", "in B, part 2 of 4 along axis 0 ([24:36, 0:24]) is all zero"),
    "zero columns": (put(W, np.s_[:, 16:], 0), W, "zeroed", "in A, part 2 of 3 along axis 1"),
    "zero box": (W, put(W, np.s_[41:, 3:], 0), "zeroed", "[41:48, 3:24]"),
    "all zero": (W, np.zeros_like(W), "zeroed", "the whole tensor"),
    "repeated": (W, put(W, np.s_[12:24], W[:12]), "repeated", "is a copy of part 0 of 4"),
    "one part": (W, put(W, np.s_[12:24], OTHER[12:24]), "one-part", "only part 1 of 4 along axis 0"),
    "left behind": (W, put(OTHER, np.s_[36:], W[36:]), "stale", "part 3 of 4 along axis 0 ([36:48, 0:24]) is the same"),
}  # fmt: skip


@pytest.mark.parametrize(("a", "b", "kind", "words"), PLANTED.values(), ids=PLANTED)
def test_an_explanation_is_named_only_when_it_gives_every_byte(a, b, kind, words, save, tiles):
    found = only_finding(save(a), save(b))
    assert found.kind == kind
    assert words in found.summary
    # The bit goes into the side that is the result, and into the part that the explanation is about.
    at = np.flatnonzero(a != b)[-1] if kind == "zeroed" else 1000 if kind == "resized" else -2
    a, b = (spoiled(a, at), b) if words.startswith(("A is B cast", "in A")) else (a, spoiled(b, at))
    assert only_finding(save(a), save(b)).kind in {"unexplained", "shape", "one-part"} - {kind}


def test_a_cast_that_drops_bits_is_told_from_one_that_rounds(save):
    assert "without rounding" in only_finding(save(W), save(TRUNCATED)).summary
    assert only_finding(save(W), save(put(TRUNCATED, (5, 5), 9))).kind == "unexplained"


def test_a_cast_is_equal_on_request_and_nothing_else_is(save):
    odd = put(W, np.s_[0, :3], [np.nan, np.inf, -0.0])
    half = odd.astype(BFLOAT16)
    half.view(np.uint16)[0, 0] = 0xFFFF  # The NaN that torch's cast gives.
    report = rankproof.diff(save(odd), save(half), allow_cast=True)
    assert (report.verdict, [found.kind for found in report.warnings if found.kind != "audit"]) == ("pass", ["cast"])
    assert "1 of them only after a cast" in report.summary
    assert rankproof.diff(save(np.float32(half)), save(half)).exit_status == 1
    large = put(W, (1, 1), 1e5)
    with np.errstate(over="ignore"):
        overflowed = large.astype(np.float16)
    step = np.array(1001, np.float32)
    for a, b in [(W, spoiled(W.astype(BFLOAT16))), (large, overflowed), (W, W.astype(np.int8)), (step, step - 1)]:
        assert rankproof.diff(save(a), save(np.asarray(b)), allow_cast=True).exit_status == 1


def test_the_rank_and_its_file_are_named_where_a_side_has_shards(save):
    rows = [13, 26, 39], []
    found = only_finding(save(W), save(put(W, np.s_[26:39], 0), *rows))
    assert (found.kind, found.side, found.files) == ("zeroed", "b", ("shard-00003-model-00001-of-00001.safetensors",))
    assert "rank 2's part" in found.summary
    as_text = rejoined(W, 12, 0, 0, sorted(range(12), key=str))
    assert "order 0, 1, 10, 11, 2," in only_finding(save(W, range(0, 48, 4), []), save(as_text)).summary
    grid = put(put(W, np.s_[:24, 12:], W[24:, :12]), np.s_[24:, :12], W[:24, 12:])
    assert "2 of A's 4 shards in each other's places" in only_finding(save(W, [24], [12]), save(grid)).summary
    found = only_finding(save(W, *rows), save(put(W, (14, 3), 7)))
    assert (found.kind, found.files) == ("unexplained", ("shard-00002-model-00001-of-00001.safetensors",))


def test_a_part_is_called_stale_when_an_earlier_step_has_its_bytes(save):
    mixed, good = save(put(W, np.s_[12:24], OTHER[12:24]), [12, 24, 36], []), save(W)
    found = only_finding(good, mixed, earlier=save(OTHER))
    assert (found.kind, found.side) == ("stale", "b")
    assert "rank 1's part" in found.summary
    assert only_finding(mixed, good, earlier=save(OTHER)).side == "a"
    assert only_finding(good, mixed, earlier=save(spoiled(OTHER, 300))).kind == "one-part"


def test_a_row_that_training_left_alone_is_no_stale_part(save):
    assert only_finding(save(W), save(put(OTHER, 0, W[0]))).kind == "unexplained"


def test_a_partition_of_deepspeeds_is_named_though_it_is_cut_flat(tmp_path):
    tensors = truth("ds_zero3")
    name = max(tensors, key=lambda name: len(tensors[name][2]))
    dtype, shape, content = tensors[name]
    third = -(-prod(shape) // 3) * 4
    tensors[name] = dtype, shape, content[:third] + bytes(third) + content[2 * third :]
    write_tensors(tmp_path / "model.safetensors", tensors)
    found = only_finding(sample("ds_zero3"), tmp_path)
    assert found.kind == "zeroed"
    assert "in B, rank 1's part" in found.summary


def test_tensors_are_found_under_other_names(save):
    ones = np.ones(8, np.float32)
    a = {"q": W, "k": OTHER, "v": SQUARE, "0.norm": ones, "1.norm": ones, "gone": CUBE}
    b = {"Q": W, "K": OTHER.T.astype(BFLOAT16), "V": spoiled(SQUARE, 5), "ln.1": ones, "ln.0": ones, "new": UNEVEN}
    assert kinds_by_name(save(a), save(b)) == {
        "q": ("renamed", "Q"),
        "k": ("renamed", "K"),
        "0.norm": ("renamed", "ln.0"),
        "1.norm": ("renamed", "ln.1"),
        **dict.fromkeys(["v", "gone"], ("only-in-a", "")),
        **dict.fromkeys(["V", "new"], ("only-in-b", "")),
    }


def test_tensors_in_each_others_places_are_exchanged_and_a_mere_copy_is_not(save):
    x, y, z, zeros = W, OTHER, random(48, 24, seed=2), np.zeros_like(W)
    a = save({"x": x, "y": y, "z": z, "0": zeros})
    for b, expected in [
        ((y, x, z, zeros), {"x": ("exchanged", "y"), "y": ("exchanged", "x")}),
        ((y, z, x, zeros), {"x": ("exchanged", "y"), "y": ("exchanged", "z"), "z": ("exchanged", "x")}),
        ((zeros, y, z, x), {"x": ("exchanged", "0"), "0": ("exchanged", "x")}),
        ((y, spoiled(x), z, zeros), {"x": ("misplaced", "y"), "y": ("unexplained", "")}),
        ((zeros, y, z, zeros), {"x": ("zeroed", "")}),
    ]:
        assert kinds_by_name(a, save(dict(zip("xyz0", b, strict=True)))) == expected


def test_a_tied_weight_that_one_side_keeps_once_is_said_to_be_that(save):
    found = only_finding(save({"embed": W, "head": W}), save({"embed": W}))
    assert (found.kind, found.tensor) == ("only-in-a", "head")
    assert "it equals embed" in found.details[0]


def test_equal_means_the_same_bits(save):
    nans = put(W, (0, 0), np.nan)
    assert rankproof.diff(save(nans), save(nans)).verdict == "pass"
    assert only_finding(save(W), save(nans)).deviation.non_finite == 1
    assert "signs of zeros" in only_finding(save(put(W, (0, 0), 0.0)), save(put(W, (0, 0), -0.0))).summary
    assert only_finding(save(np.array([2**62, 1])), save(np.array([2**62 + 1, 1]))).deviation.largest == 1
    assert only_finding(save(np.array(3.0)), save(np.array([3.0]))).kind == "reshaped"
    assert only_finding(save(np.zeros((0, 3))), save(np.zeros((0, 4)))).kind == "shape"


def test_a_prefix_is_selected_on_each_side_that_has_it(save):
    a, b = save({"model.w": W, "model_ema.w": OTHER, "optim.w.exp_avg": OTHER}), save({"w": W})
    assert "give --select model." in rankproof.diff(a, b).notes[-1]
    for prefix, pair in product(("model.", "model"), ((a, b), (b, a), (a, a))):
        report = rankproof.diff(*pair, select=prefix)
        assert (report.verdict, report.counts.passed) == ("pass", 1)
    assert rankproof.diff(a, save({"model.w": W}), exclude=["optim.", "model_ema."]).verdict == "pass"
    with pytest.raises(rankproof.UsageError, match=r"--select modle\.: no name .* model\. \(1 tensor\)"):
        rankproof.diff(a, b, select="modle.")


def test_having_nothing_to_compare_is_no_pass(save):
    assert rankproof.diff(save(np.zeros(0)), save(np.zeros(0))).verdict != "pass"
    assert rankproof.diff(save(W), save(W), exclude="w").verdict == "inconclusive"


def test_damage_fails_even_if_both_sides_have_it_and_the_rest_is_still_compared(tmp_path):
    folder = copy_of("dcp_even", tmp_path)
    flip(folder / "__3_0.distcp", 8000)
    assert [(found.kind, found.side) for found in rankproof.diff(folder, folder).findings] == [
        ("damaged", "a"),
        ("damaged", "b"),
    ]
    damage, difference = rankproof.diff(sample("dcp_even"), folder).findings
    assert (damage.side, damage.files, difference.deviation.differing) == ("b", ("__3_0.distcp",), 1)
    (folder / "__1_0.distcp").unlink()
    report = rankproof.diff(sample("dcp_even"), folder)
    assert {found.kind for found in report.findings} == {"damaged"}
    assert report.counts.unsupported


def test_a_file_that_changes_during_the_comparison_makes_it_inconclusive(save):
    a, b = save(W), save(W)

    class Saver(Progress):
        def update(self, label, done, total):
            if label.startswith("comparing"):
                shutil.copy(save(OTHER) / "model.safetensors", b / "new")
                (b / "new").replace(b / "model.safetensors")

    report = rankproof.diff(a, b, progress=Saver())
    assert (report.verdict, report.findings) == ("inconclusive", ())


def test_compressed_chunks_are_compared_through_a_temporary_file(monkeypatch, tmp_path):
    monkeypatch.setattr(stored, "_SPOOLED", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert rankproof.diff(sample("orbax_zarr2"), sample("orbax_ocdbt")).verdict == "pass"
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_a_tensor(save):
    full = np.arange(1 << 24, dtype=np.float32).reshape(2048, -1)
    a, b = save(full, [], [3000]), save(full.T)
    tracemalloc.start()
    try:
        assert only_finding(a, b).kind == "transposed"
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_the_command_as_its_user_runs_it(save):
    a, b = save({"model.w": W}), save(W.astype(BFLOAT16))
    result = run("diff", a, b, "--select", "model.")
    assert (result.status, [found["kind"] for found in result.findings]) == (1, ["cast"])
    assert "FAIL  w  float32 [48, 24] in A, bfloat16 [48, 24] in B" in result.stdout
    assert run("diff", a, b, "--select", "model.", "--allow-cast").status == 0
    before = (b / "model.safetensors").read_bytes()
    for arguments in ([a, b, "--json", b / "model.safetensors"], [a, a / "absent"]):
        result = run("diff", *arguments, with_json=False)
        assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert (b / "model.safetensors").read_bytes() == before


def test_a_side_whose_own_names_start_with_the_prefix_is_left_whole(tmp_path):
    model = {"model.norm.weight": np.arange(4.0), "lm_head.weight": np.arange(6.0)}
    write_arrays(tmp_path / "a.safetensors", {f"model.{name}": values for name, values in model.items()})
    write_arrays(tmp_path / "b.safetensors", model)
    assert rankproof.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors", select="model.").counts.passed == 2


def test_an_integer_that_float64_cannot_hold_is_no_cast(tmp_path):
    write_arrays(tmp_path / "a.safetensors", {"n": np.array([2**53 + 1, 5])})
    write_arrays(tmp_path / "b.safetensors", {"n": np.array([2.0**53, 5])})
    assert rankproof.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors", allow_cast=True).verdict == "fail"
