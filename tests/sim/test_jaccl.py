"""The model of JACCL's ring and mesh, and of the two bugs that MLX had in them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.simulated import UNWRITTEN, simulator

import rankproof
from rankproof.collectives.sim.cluster import JACCL_OPS, Cluster
from rankproof.collectives.sim.jaccl import frame_size, mesh_frames, ring_frames
from rankproof.model.cases import Case
from rankproof.units import KIB, MIB

_ = UNWRITTEN
INPUTS = [[10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]]
GATHER = Case("all_gather", "int32", 4)


def test_both_faults_of_4443_give_the_known_table():
    assert simulator("mlx-4443", 3)(GATHER, INPUTS) == [
        [10, 11, 12, 13, _, _, _, _, _, _, _, _],
        [10, 11, _, _, 20, 21, 22, 23, _, _, _, _],
        [10, 11, _, _, _, _, _, _, 30, 31, 32, 33],
    ]


def test_when_both_directions_carry_the_lower_half_no_upper_half_arrives():
    assert simulator("mlx-4443-halves", 3)(GATHER, INPUTS) == [
        [10, 11, 12, 13, 20, 21, _, _, 30, 31, _, _],
        [10, 11, _, _, 20, 21, 22, 23, 30, 31, _, _],
        [10, 11, _, _, 20, 21, _, _, 30, 31, 32, 33],
    ]


def test_when_the_copy_is_bounded_by_one_region_only_rank_0s_moves():
    assert simulator("mlx-4443-bound", 3)(GATHER, INPUTS) == [
        [10, 11, 12, 13, _, _, _, _, _, _, _, _],
        [10, 11, 12, 13, 20, 21, 22, 23, _, _, _, _],
        [10, 11, 12, 13, _, _, _, _, 30, 31, 32, 33],
    ]


@given(st.integers(1, 70), st.integers(1, 4))
def test_the_unwritten_half_begins_after_one_slice_for_each_wire(size, wires):
    half = min(size, wires * -(-size // (2 * wires)))
    outputs = simulator(f"mlx-4443-halves:wires={wires}", 2)(
        Case("all_gather", "uint8", size), [[1] * size, [2] * size]
    )
    assert outputs[0] == [1] * size + [2] * half + [_] * (size - half)


def test_a_recycled_buffer_can_hide_4443_behind_an_earlier_right_answer():
    call = simulator("mlx-4443:buffers=recycled,after=1", 3)
    right = call(GATHER, INPUTS)
    assert right[0] == [value for row in INPUTS for value in row]
    assert call(GATHER, INPUTS) == right
    assert call(GATHER, np.add(INPUTS, 100))[0] == [110, 111, 112, 113, *right[0][4:]]


def test_fresh_data_shows_4443_in_recycled_buffers():
    plan = {"ops": "all_gather", "dtypes": "int32", "sizes": 64, "explain_time": 0.1}
    report = rankproof.sweep(backend="sim", fault="mlx-4443:buffers=recycled,after=1", **plan)
    assert report.findings[0].kind in ("stale", "unwritten")


def test_3451_sums_a_ranks_own_third_frame_in_place_of_its_first():
    count = MIB // 4 + 1
    inputs = [np.arange(count) * scale for scale in (1, 10, 100)]
    outputs = simulator("mlx-3451", 3)(Case("all_reduce", "int32", count, "sum"), inputs)
    assert [output[0] for output in outputs] == [scale * (count - 1) for scale in (1, 10, 100)]
    assert all(output[1:] == sum(inputs)[1:].tolist() for output in outputs)


@pytest.mark.parametrize(
    ("dtype", "size", "verdict"), [("int32", MIB, "pass"), ("int32", MIB + 4, "fail"), ("bfloat16", MIB + 4, "pass")]
)
def test_3451_begins_above_1_mib_and_spares_what_takes_the_ring_algorithm(dtype, size, verdict):
    plan = {"ops": "all_reduce", "dtypes": dtype, "sizes": size, "explain_time": 0.01}
    assert rankproof.sweep(backend="sim", fault="mlx-3451", **plan).verdict == verdict


@given(
    st.sampled_from(["jaccl-ring", "jaccl-mesh"]),
    st.sampled_from(JACCL_OPS),
    st.sampled_from(["uint8", "bfloat16", "int32", "int64"]),
    st.integers(0, 70) | st.integers(0, 3_000_000),
    st.integers(2, 8),
    st.integers(1, 4),
)
def test_the_frames_cover_each_output_exactly_once(transport, op, dtype, count, ranks, wires):
    case, at = Case(op, dtype, count), 0
    for frame in sorted(Cluster(ranks, transport, wires).frames(case, ranks // 2), key=lambda frame: frame.start):
        assert frame.start == at
        at = frame.stop
    assert at == case.size * (ranks if op == "all_gather" else 1)


def test_a_frame_is_the_largest_power_of_two_in_the_message_from_4_to_512_kib():
    messages = [1, 8 * KIB - 1, 8 * KIB, 512 * KIB - 1, 512 * KIB, 8 * MIB]
    assert [frame_size(message) // KIB for message in messages] == [4, 4, 8, 256, 512, 512]


@pytest.mark.parametrize(
    ("frames", "op", "last_size", "lanes_before", "lanes_after"),
    [
        (ring_frames, "all_reduce", 32 * KIB, 1, 4),
        (ring_frames, "reduce_scatter", 64 * KIB, 2, 4),
        (mesh_frames, "all_reduce", 512 * KIB - 4, 1, 2),
    ],
)
def test_more_wires_and_directions_come_in_at_the_switches(frames, op, last_size, lanes_before, lanes_after):
    def lanes(size):
        return len({(frame.wire, frame.direction) for frame in frames(Case(op, "int32", size // 4), 3, 0, 2)})

    assert (lanes(last_size), lanes(last_size + 4)) == (lanes_before, lanes_after)


def test_a_bad_link_of_the_ring_damages_all_that_passes_through_it():
    outputs = simulator("zeroed:on=jaccl-ring,link=0-1,start=0", 3)(GATHER, INPUTS)
    assert outputs == [
        [10, 11, 12, 13, 20, 21, 22, 23, 30, 31, 32, 33],
        [0, 0, 12, 13, 20, 21, 22, 23, 0, 0, 32, 33],
        [0, 0, 12, 13, 20, 21, 22, 23, 30, 31, 32, 33],
    ]


@pytest.mark.parametrize("transport", ["jaccl-ring", "jaccl-mesh"])
def test_a_healthy_transport_passes_and_is_said_to_be_simulated(transport):
    plan = {"dtypes": "uint8,int32", "sizes": "4,36,32772,600000", "reduce": "sum"}
    report = rankproof.sweep(backend="sim", fault=f"none:on={transport},wires=3,buffers=recycled", **plan)
    assert (report.verdict, report.simulated) == ("pass", True)
    assert report.libraries[0].name.startswith("MLX jaccl")


def test_a_fault_of_the_second_wire_is_traced_to_the_one_wire_switch():
    report = rankproof.sweep(
        backend="sim",
        fault="zeroed:on=jaccl-ring,wires=2,wire=1",
        ops="all_reduce",
        dtypes="int32",
        sizes="4,40000",
        explain_time=600,
    )
    particulars = report.findings[0].particulars
    assert particulars["smallest_failing_bytes"] == 32772
    assert "one-wire switch" in particulars["switch"]
