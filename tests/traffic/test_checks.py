"""The laws, on calls that are made up in one process: the digests of real arrays, and the tallies of all the ranks."""

from functools import reduce

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rankproof.backends.catalog import CATALOG
from rankproof.traffic.checks import digests, tree
from rankproof.traffic.checks.calls import CallForm, CallSeries, WatchedCall
from rankproof.traffic.checks.digests import STRETCH_BYTES, Wanted, measure
from rankproof.traffic.checks.tallies import CallTally, judge_tally, tally_call
from rankproof.traffic.checks.tree import TallyTree
from rankproof.traffic.watch.mlx.arrays import MlxArrays
from rankproof.traffic.watch.torch.arrays import TORCH_ARRAYS, dtype_name

FLOATS = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])
DTYPES = FLOATS | st.sampled_from([torch.int8, torch.int32, torch.int64])
# On both sides of a small call, of a whole stretch, and of a cache's worth.
LENGTHS = st.sampled_from([1, 7, 300, 4099, 16_384, 40_001, 65_536, 300_007])
SEEDS = st.integers(0, 1 << 30)
MOVED = Wanted(checksums=True, in_order=True, peaks=True, fan=64)


def random(length, dtype, seed):
    return (torch.randn(length, generator=torch.Generator().manual_seed(seed)) * 20).to(dtype)


def checksums(tensor, pieces=1):
    return measure(TORCH_ARRAYS, tensor, pieces, MOVED).checksums()


@given(DTYPES, LENGTHS, st.integers(2, 4), SEEDS)
def test_a_piece_has_one_checksum_wherever_it_lies(dtype, length, pieces, seed):
    unaligned = random(pieces * length + 1, dtype, seed)[1:]
    assert checksums(unaligned, pieces) == [checksums(piece.clone())[0] for piece in unaligned.chunk(pieces)]


@pytest.mark.parametrize("length", [20_001, 65_536, 300_007])
def test_cutting_a_buffer_into_tiles_changes_no_measure(monkeypatch, length):
    def measures():
        digest = measure(TORCH_ARRAYS, random(3 * length, torch.int32, 0), 3, Wanted(True, True, block=4096))
        return digest.checksums(), digests.flattened(digest.sums).tolist()

    whole = measures()
    monkeypatch.setattr(digests, "_TILE", 1 << 16)
    assert measures() == whole


@given(DTYPES, LENGTHS, SEEDS, st.data())
def test_any_flipped_bit_changes_the_checksum(dtype, length, seed, data):
    before = checksums(tensor := random(length, dtype, seed))
    tensor.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksums(tensor) != before


@given(st.integers(0, 2 * STRETCH_BYTES // 8), st.integers(1, 70) | st.sampled_from([512, STRETCH_BYTES // 8]))
def test_two_words_that_change_places_change_the_checksum(first, distance):
    before = checksums(words := random(3 * STRETCH_BYTES // 8 + 5, torch.float64, 0))
    words[[first, first + distance]] = words[[first + distance, first]]
    assert checksums(words) != before


@given(FLOATS, LENGTHS, st.data())
def test_a_nan_shows_anywhere_and_infinities_are_not_taken_for_one(dtype, length, data):
    tensor = random(length, dtype, 0)
    tensor[0], tensor[-1] = float("inf"), float("-inf")
    assert not measure(TORCH_ARRAYS, tensor, 1, MOVED).has_nan()
    tensor[data.draw(st.integers(0, length - 1))] = float("nan")
    assert measure(TORCH_ARRAYS, tensor, 1, MOVED).has_nan()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float16])
def test_mlx_and_torch_measure_alike(dtype):
    tensor, wanted = random(3 * 40_001, dtype, 0), Wanted(True, True, True, 256, True, 64)
    theirs, ours = measure(MlxArrays(), mx.array(tensor.numpy()), 3, wanted), measure(TORCH_ARRAYS, tensor, 3, wanted)
    theirs.convert(np.array)
    assert theirs.checksums() == ours.checksums()
    np.testing.assert_allclose(digests.flattened(theirs.sums), digests.flattened(ours.sums), atol=0.01)


def judge(form, inputs, outputs):
    """Each rank has a list of buffers going in, and one coming out."""
    members, calls = tuple(range(len(inputs))), []
    for place in members:
        calls.append(call := WatchedCall(CallSeries("all", members, place), 0, form, 1, "", CATALOG["gloo"]))
        call.measure_inputs(TORCH_ARRAYS, inputs[place])
        call.measure_outputs(TORCH_ARRAYS, outputs[place])
    total, *others = (tally_call(call)[0] for call in calls)
    for other in others:
        total.add(other)
    return judge_tally(calls[0], total)


def judge_sum(op, inputs, result, reduction="sum"):
    form, ranks = CallForm(op, result.nbytes, dtype_name(result.dtype), reduction), len(inputs)
    if op == "all_reduce":
        return judge(form, [[(tensor, 1)] for tensor in inputs], [[(result, 1)]] * ranks)
    return judge(form, [[(tensor, ranks)] for tensor in inputs], [[(part, 1)] for part in result.chunk(ranks)])


SUMS = st.sampled_from(["all_reduce", "reduce_scatter"])
SHAPES = {
    "normal": lambda tensor: tensor,
    "constant": lambda tensor: torch.full_like(tensor, tensor[0].item()),
    "positive": torch.abs,
    "heavy tails": lambda tensor: (tensor / 40) ** 9,
    "tiny": lambda tensor: tensor * torch.finfo(tensor.dtype).tiny / 30,
    "huge": lambda tensor: tensor * (torch.finfo(tensor.dtype).max / 100),
}


@settings(max_examples=150)
@given(SUMS, FLOATS, LENGTHS, st.integers(2, 9), st.sampled_from(list(SHAPES)), st.booleans(), SEEDS)
def test_rounding_and_overflow_are_never_a_wrong_sum(op, dtype, length, ranks, shape, is_average, seed):
    inputs = [SHAPES[shape](random(-(-length // ranks) * ranks, dtype, seed + rank)) for rank in range(ranks)]
    total = reduce(torch.add, inputs)
    assert not judge_sum(op, inputs, total / ranks if is_average else total, "avg" if is_average else "sum").is_wrong


@given(SUMS, DTYPES, LENGTHS, st.integers(2, 5), SEEDS, st.data())
def test_an_error_of_twice_the_stated_size_is_seen_in_any_element(op, dtype, length, ranks, seed, data):
    length = -(-length // ranks) * ranks
    inputs = [random(length, dtype, seed + rank).sign() for rank in range(ranks)]
    total = reduce(torch.add, inputs)
    healthy = judge_sum(op, inputs, total)
    assert (healthy.is_wrong, healthy.strength) == (False, "rounding" if dtype.is_floating_point else "exact")
    total[data.draw(st.integers(0, length - 1))] += 2 * healthy.resolution or 1
    assert judge_sum(op, inputs, total).is_wrong


@given(SUMS, FLOATS, LENGTHS, st.sampled_from([float("nan"), float("inf")]))
def test_finite_inputs_far_from_overflow_must_give_a_finite_sum(op, dtype, length, value):
    inputs = [random(2 * length, dtype, rank) / 20 for rank in range(2)]
    (total := inputs[0] + inputs[1])[length // 2] = value
    assert judge_sum(op, inputs, total).is_wrong


@given(st.sampled_from(["all_gather", "all_to_all"]), st.integers(2, 5), st.sampled_from([3, 40_001]), st.data())
def test_pieces_must_arrive_in_their_places(op, ranks, length, data):
    pieces = ranks if op == "all_to_all" else 1
    sent = [random(pieces * length, torch.float32, rank).view(pieces, length) for rank in range(ranks)]
    got = [torch.stack([tensor[place % pieces] for tensor in sent]) for place in range(ranks)]
    buffers = [[(tensor, pieces)] for tensor in sent], [[(tensor, ranks)] for tensor in got]
    assert not judge(CallForm(op), *buffers).is_wrong
    place, first, second = (data.draw(st.integers(0, ranks - 1)) for _ in range(3))
    assume(first != second)
    got[place][[first, second]] = got[place][[second, first]]
    assert judge(CallForm(op), *buffers).is_wrong


@given(st.integers(2, 90), st.randoms())
def test_the_tree_counts_each_rank_once_in_any_order_and_none_hears_from_many(ranks, order):
    members, totals, heard = tuple(range(ranks)), [], dict.fromkeys(range(ranks), 0)

    def on_whole(call, tally):
        totals.append(tally.balances)
        trees[0].clear("all", call.number)

    trees = [TallyTree(on_whole, pytest.fail) for _ in members]
    for rank in order.sample(members, ranks):
        call = WatchedCall(CallSeries("all", members, rank), 0, CallForm("all_gather"), 1, "")
        trees[rank].add("all", CallTally(0, 1, balances=[rank + 1]), call)
        while messages := [message for node in trees for message in node.take_outgoing()]:
            for receiver, message in messages:
                heard[receiver] += 1
                trees[receiver].receive(message)
    assert totals == [[ranks * (ranks + 1) // 2]] and max(heard.values()) <= 5
    assert not any(list(node.open_calls()) for node in trees)


def test_calls_that_a_rank_never_answers_are_given_up_and_counted(monkeypatch):
    monkeypatch.setattr(tree, "MOST_OPEN_CALLS", 10)
    series, lost = CallSeries("all", (0, 1), 0), []
    first = TallyTree(pytest.fail, lost.append)
    for number in range(25):
        first.add("all", CallTally(number, 1), WatchedCall(series, number, CallForm("barrier"), 1, ""))
    assert [call.number for call in lost] == list(range(15)) and len(list(first.open_calls())) == 10


@given(st.integers(2, 20), SEEDS, st.integers(1, 12))
def test_a_sample_has_its_share_of_every_call_of_a_step(every, seed, calls_in_a_step):
    series = CallSeries("all", (0, 1), 0)
    numbers = range(0, 100 * every * calls_in_a_step, calls_in_a_step)
    assert 55 <= sum(series.is_sampled(number, every, seed) for number in numbers) <= 150
