"""Large buffers are checked and filled for the next call in one pass, which must miss nothing and lose no evidence."""

from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.collectives.run.memory import HostMemory
from rankproof.model.cases import Case
from rankproof.units import MIB

PAYLOAD = Payload(Case("all_gather", "uint8", MIB + 77), 0, 2)


def after_a_right_call():
    memory = HostMemory()
    buffers = CallBuffers(memory, 0, PAYLOAD, 0, in_place=False)
    memory.reserve(buffers.stop)
    request = buffers.open()
    buffers.fill(0)
    request.target.numpy()[:] = read_joined(PAYLOAD.output(0, 0))
    return buffers, request.source.numpy(), request.target.numpy()


def test_after_a_right_call_the_buffers_are_ready_for_the_next():
    buffers, source, target = after_a_right_call()
    assert buffers.is_right(is_last=False)
    assert (target == POISON).all() and source.tobytes() == PAYLOAD.input(1, 0).read().tobytes()


@given(st.booleans(), st.integers(0, 3 * MIB))
def test_one_wrong_bit_is_seen_and_the_buffers_stay_as_the_call_left_them(in_input, at):
    buffers, source, target = after_a_right_call()
    damaged = source if in_input else target
    damaged[-at % len(damaged)] ^= 1
    left = source.tobytes(), target.tobytes()
    assert not buffers.is_right(is_last=False)
    assert (source.tobytes(), target.tobytes()) == left
