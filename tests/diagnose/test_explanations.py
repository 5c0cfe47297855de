"""Each fault is made here from its mechanism, with plain numpy, and the diagnosis must name it and its particulars."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.spoiled import TrueCall

from rankproof.collectives.diagnose.wrong_call import Stray
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.markers import POISON, canary
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import Case

SUMMABLE = ["int32", "float32", "bfloat16", "float16", "int64", "float64", "uint8", "complex64"]


def spans(explanation):
    return [(piece.start, piece.stop) for piece in explanation.pieces]


def total(parts):
    return sum(parts[1:], parts[0])


def test_an_unwritten_tail_is_named_to_the_byte():
    call = TrueCall("all_gather", "int32", 101)
    output = call.right().view(np.uint8)
    output[801:808] = POISON
    explanation = call.read(output)
    assert (explanation.kind, spans(explanation)) == ("unwritten", [(801, 808)])
    assert explanation.text == "bytes 397..403 of rank 1's region: never written"


def test_an_unwritten_part_of_an_in_place_sum_still_holds_the_input():
    call = TrueCall("all_reduce", "float32", 500, rank=1)
    output = call.right()
    output[400:] = call.inputs()[1][400:]
    explanation = call.read(output, in_place=True)
    assert (explanation.kind, spans(explanation)) == ("unwritten", [(1600, 2000)])


def test_every_other_element_zeroed_is_one_reading():
    call = TrueCall("broadcast", "float32", 300_000, rank=1)
    output = call.right()
    output[1::2] = 0
    assert call.read(output).kind == "zeroed"


def test_misplaced_data_names_its_owner_and_offset():
    call = TrueCall("all_gather", "int32", 8193, rank=2)
    output = call.right()
    output[4097:8193] = call.inputs()[0][:4096]
    explanation = call.read(output)
    assert explanation.text == "elements 4097..8192 of rank 0's region: filled with rank 0's elements 0..4095"
    assert explanation.particulars == {"at_byte": 16388, "source_byte": 0, "source_rank": 0}


def test_a_misplacement_inside_an_element_is_told_in_bytes():
    call = TrueCall("all_gather", "float64", 100)
    output = call.right().view(np.uint8)
    output[1603:1700] = call.inputs()[1].view(np.uint8)[10:107]
    assert call.read(output).text == "bytes 3..99 of rank 2's region: filled with rank 1's bytes 10..106"


def test_a_frame_from_far_away_in_a_long_buffer_is_traced_to_its_true_place():
    call = TrueCall("send_recv", "uint8", 8 << 20)
    output = call.right()
    output[5 << 20 : (5 << 20) + 4096] = output[1 << 20 : (1 << 20) + 4096]
    assert call.read(output).particulars == {"at_byte": 5 << 20, "source_byte": 1 << 20, "source_rank": 2}


def test_thousands_of_exchanged_frames_are_explained():
    call = TrueCall("all_reduce", "int32", 1 << 20)
    assert call.read(call.right().reshape(-1, 2, 256)[:, ::-1].ravel()).kind == "misplaced"


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x[::-1], "in reverse order"),
        (lambda x: x.byteswap(), "bytes are in reverse order"),
        (lambda x: x.reshape(20, -1).T.ravel(), "in other places; [1] belongs at ["),
        (lambda x: x[np.arange(len(x)) // 2], "in other places; [1] belongs at [0]"),
    ],
)
def test_elements_shuffled_one_by_one_are_misplaced(op, spoil, words):
    call = TrueCall(op, "int32", 1000)
    explanation = call.read(spoil(call.right()))
    assert explanation.kind == "misplaced"
    assert words in explanation.text


def test_reading_one_element_too_far_shows_the_fence():
    call = TrueCall("send_recv", "int32", 50)
    output = np.append(call.right()[1:].view(np.uint8), np.full(4, canary(2, is_output=False), np.uint8))
    explanation = call.read(output)
    assert explanation.kind == "misplaced"
    assert explanation.text.endswith("element 49: read from the memory just outside a buffer")


@pytest.mark.parametrize("dtype", ["int32", "float32", "bfloat16"])
@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter"])
def test_one_input_misplaced_before_summing_names_the_rank(op, dtype):
    call = TrueCall(op, dtype, 3000, rank=1)
    inputs = call.inputs()
    inputs[2] = np.roll(inputs[2], -512)
    explanation = call.read(total(inputs)[3000:6000] if op == "reduce_scatter" else total(inputs))
    assert (explanation.kind, explanation.particulars["share_of"]) == ("misplaced", [2])
    assert "rank 2's share of the sum was taken from rank 2's elements" in explanation.text


def test_a_send_buffer_overwritten_with_the_result_is_traced():
    """As in JAX on the CPU, where the write overtakes the send in the middle of an element."""
    call = TrueCall("reduce_scatter", "int32", 1000, ranks=2)
    mine, theirs = call.inputs()
    theirs.view(np.uint8)[3903:4000] = (mine + theirs).view(np.uint8)[7903:8000]
    explanation = call.read((mine + theirs)[:1000])
    assert "rank 1's share of the sum was taken from the result's elements 1976..1999" in explanation.text


def test_one_input_shifted_by_a_byte_before_summing_is_misplaced():
    call = TrueCall("all_reduce", "int32", 1000)
    inputs = call.inputs()
    inputs[1] = np.roll(inputs[1].view(np.uint8), -1).view(np.int32)
    explanation = call.read(total(inputs))
    assert (explanation.kind, explanation.particulars["source_byte"]) == ("misplaced", 1)


@pytest.mark.parametrize("ago", [1, 2])
@pytest.mark.parametrize("op", ["all_reduce", "all_to_all", "reduce_scatter"])
def test_stale_data_names_the_call_that_it_came_from(op, ago):
    call = TrueCall(op, "float32", 700, rank=1)
    output = call.right()
    output[100:600] = call.right(ago)[100:600]
    explanation = call.read(output)
    assert (explanation.kind, explanation.particulars["calls_ago"], explanation.earlier.serial) == (
        "stale",
        ago,
        4 - ago,
    )


def test_stale_data_from_another_op_size_and_dtype_is_found():
    call = TrueCall("all_gather", "uint8", 999)
    output = call.right()
    output[999:] = call.earlier_output()[999:2997]
    explanation = call.read(output)
    assert explanation.kind == "stale"
    assert "from 3 calls earlier (all_reduce of float64 x 3001)" in explanation.text


def test_stale_data_from_hundreds_of_calls_ago_is_found():
    call = TrueCall("all_gather", "int32", 999)
    call.serial = 1000
    call.history = [Trial(Case("all_gather", "uint8", 20_000 + n), 3, 0, 3 * n) for n in range(300)]
    old = read_joined(Payload(call.history[100].case, 0, 3).output(301, 0))
    explanation = call.read(old[: 999 * 12])
    assert (explanation.kind, explanation.particulars["calls_ago"]) == ("stale", 699)


def test_a_stale_partial_sum_in_a_ring_is_found():
    call = TrueCall("all_reduce", "int32", 400, ranks=4)
    now, before = call.inputs(), call.inputs(1)
    explanation = call.read(now[0] + now[1] + before[2] + before[3])
    assert (explanation.kind, explanation.particulars["share_of"]) == ("stale", [2, 3])


@pytest.mark.parametrize("dtype", SUMMABLE)
@pytest.mark.parametrize("weights", [[1, 0, 1], [1, 1, 2], [2, 0, 1], [0, 3, 0], [2, 2, 2]])
def test_the_times_that_each_rank_was_counted_are_recovered(dtype, weights):
    call = TrueCall("all_reduce", dtype, 600)
    counted = [data for data, times in zip(call.inputs(), weights, strict=True) for _ in range(times)]
    explanation = call.read(total(counted))
    assert (explanation.kind, explanation.particulars["weights"]) == ("miscounted", weights)


@pytest.mark.parametrize(("dtype", "ranks"), [("int32", 7), ("float32", 64), ("bfloat16", 256)])
def test_any_weights_are_recovered_among_many_ranks(dtype, ranks):
    call = TrueCall("all_reduce", dtype, 2000, ranks=ranks)
    weights = np.ones(ranks, int)
    weights[[1, 4, 6]] = 0, 3, 2
    output = np.tensordot(weights, np.array(call.inputs()).astype(np.float64), 1)
    output = output.astype(np.int64).astype(call.dtype)
    assert call.read(output).particulars["weights"] == weights.tolist()


@pytest.mark.parametrize(
    ("asked", "dtype", "made", "name"),
    [
        ("max", "int32", lambda x: x.min(0), "min"),
        ("avg", "float32", lambda x: x.sum(0), "sum"),
        ("sum", "float32", lambda x: x.max(0), "max"),
        ("sum", "float32", lambda x: x.mean(0), "avg"),
        ("sum", "int32", lambda x: np.bitwise_or.reduce(x), "bor"),
        ("sum", "float32", lambda x: x.view(np.int32).sum(0, dtype=np.int32), "sum as int32"),
    ],
)
def test_the_op_that_was_really_made_is_named(asked, dtype, made, name):
    call = TrueCall("all_reduce", dtype, 300, reduce=asked)
    explanation = call.read(made(np.array(call.inputs())))
    assert (explanation.kind, explanation.particulars["actual_op"]) == ("wrong-op", name)


def test_a_saturating_sum_and_a_signed_comparison_are_wrong_ops():
    call = TrueCall("all_reduce", "uint8", 300, values="full")
    clipped = np.minimum(np.array(call.inputs(), int).sum(0), 255).astype(np.uint8)
    assert call.read(clipped).particulars["actual_op"] == "saturating sum"
    call = TrueCall("all_reduce", "uint64", 300, reduce="min", values="full")
    assert call.read(np.array(call.inputs()).view(np.int64).min(0)).particulars["actual_op"] == "min as int64"


def truncated(values, kept):
    return (values.view(np.uint32) >> 24 - kept << 24 - kept).view(np.float32)


def through_bfloat16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    ("spoil", "bits", "where"),
    [
        (lambda x: truncated(total(x), 23), 23, "the result"),
        (lambda x: truncated(total(x), 11), 11, "the result"),
        (lambda x: through_bfloat16(total(x)), 8, "the result"),
        (lambda x: total([through_bfloat16(data) for data in x]), 8, "the inputs"),
        (lambda x: total([truncated(data, 16) for data in x]), 16, "the inputs"),
        (lambda x: x[0] + truncated(x[1], 10) + x[2], 10, "rank 1's input"),
    ],
)
def test_lost_precision_says_how_many_bits_survive_and_where(spoil, bits, where):
    call = TrueCall("all_reduce", "float32", 2000)
    explanation = call.read(spoil(call.inputs()))
    assert (explanation.kind, explanation.particulars["bits"], explanation.particulars["stage"]) == (
        "precision",
        bits,
        where,
    )


def test_integers_that_passed_through_float32_lost_precision():
    call = TrueCall("all_gather", "int32", 500)
    explanation = call.read(call.right().astype(np.float32).astype(np.int64).astype(np.int32))
    assert (explanation.kind, explanation.particulars["bits"]) == ("precision", 24)


@pytest.mark.parametrize("bit", [0, 9, 22, 30, 31])
@pytest.mark.parametrize("op", ["all_reduce", "gather"])
def test_one_flipped_bit_is_named(op, bit):
    call = TrueCall(op, "float32", 1000)
    output = call.right()
    output.view(np.uint32)[777] ^= 1 << bit
    explanation = call.read(output)
    assert (explanation.kind, explanation.particulars["bit"], spans(explanation)) == ("bit-flip", bit, [(3108, 3112)])


def test_one_element_that_lacks_a_rank_is_miscounted_and_no_flipped_exponent():
    call = TrueCall("all_reduce", "float16", 5000, ranks=2, values="full")
    output = call.right()
    output[1234] = call.inputs()[0][1234]
    explanations = {explanation.kind: explanation for explanation in call.diagnose(output).explanations}
    assert explanations["miscounted"].particulars["weights"] == [1, 0]
    assert "bit-flip" not in explanations


def test_ignored_strides_are_named():
    call = TrueCall("broadcast", "int32", 12, rank=1, input_layout="transposed")
    explanation = call.read(call.right().reshape(4, 3).T.ravel())
    assert (explanation.kind, explanation.text) == (
        "misplaced",
        "elements 1..10: the transposed input was read as though contiguous",
    )


def test_a_write_past_the_end_and_a_changed_input_give_their_ranges():
    call = TrueCall("all_reduce", "int32", 10)
    explanation = call.read(call.right()[::-1], strays=(Stray("output", 40, 48, 8, 40),))
    assert explanation.kind == "overrun"
    assert "bytes 0..7 past the end of the output" in explanation.text
    changed = call.inputs()[0]
    changed[7:9] += 1
    observation = call.diagnose(call.right()[::-1], input=changed.view(np.uint8))
    assert (observation.explanations[0].kind, observation.buffer, observation.ranges) == (
        "input-changed",
        "input",
        ((7, 9),),
    )


def test_half_explained_is_unexplained():
    call = TrueCall("all_reduce", "int32", 1000)
    output = call.right()
    output[:500] = 0
    output[500:] = np.random.default_rng(0).integers(-(2**31), 2**31, 500)
    observation = call.diagnose(output)
    assert (observation.explanations, observation.wrong, observation.ranges) == ((), 1000, ((0, 1000),))


OPS = st.sampled_from(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "send_recv"])


@given(OPS, st.sampled_from(SUMMABLE), st.integers(16, 3000), st.integers(2, 5), st.integers(0, 2**32))
def test_random_bytes_are_unexplained(op, dtype, count, ranks, seed):
    call, random = TrueCall(op, dtype, count, ranks=ranks), np.random.default_rng(seed)
    output = call.right().view(np.uint8)
    start = random.integers(0, len(output) - 15)
    stop = random.integers(start + 16, len(output) + 1)
    output[start:stop] = random.integers(0, 256, stop - start)
    assert call.read(output) is None


@settings(max_examples=200)
@given(OPS, st.sampled_from(SUMMABLE), st.integers(64, 40_000), st.integers(2, 5), st.integers(0, 2**32))
def test_a_random_fault_in_a_random_place_gets_its_own_kind_and_stays_within_its_place(op, dtype, count, ranks, seed):
    call, random = TrueCall(op, dtype, count, ranks=ranks), np.random.default_rng(seed)
    output = call.right()
    length = int(random.integers(24, len(output) // 2))
    start, elsewhere = random.choice(len(output) - length + 1, 2, replace=False)
    faults = {
        "unwritten": np.full(output.nbytes, POISON, np.uint8).view(output.dtype),
        "zeroed": np.zeros_like(output),
        "stale": call.right(1 + seed % 2),
        "misplaced": np.roll(output, start - elsewhere),
        "bit-flip": (
            output.view(np.uint8) ^ np.resize(np.eye(output.itemsize, dtype=np.uint8)[0] * 4, output.nbytes)
        ).view(output.dtype),
    }
    if op == "all_reduce":
        faults["miscounted"] = total(call.inputs()[1:])
    kind = random.choice(list(faults))
    output[start : start + length] = faults[kind][start : start + length]
    assume(output.tobytes() != call.right().tobytes())
    # Two calls' windows into the table can overlap. A run that both hold is as truly stale as misplaced.
    run = output[start : start + length].tobytes()
    assume(not (run in call.right().tobytes() and any(run in call.right(ago).tobytes() for ago in (1, 2))))
    explanation = call.read(output)
    assert explanation.kind == kind
    assert start * output.itemsize <= explanation.pieces[0].start
    assert explanation.pieces[-1].stop <= (start + length) * output.itemsize
