"""Each layout's buffers, with numpy standing in for the library."""

import numpy as np
import pytest

from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.collectives.run.memory import HostMemory
from rankproof.model.cases import DENSE_LAYOUTS, LAYOUTS, Case


def after_a_right_call(layout):
    """Rank 0's slot in an all_gather whose input and output both have the layout."""
    payload = Payload(Case("all_gather", "int16", 30, input_layout=layout, output_layout=layout), 0, 2)
    memory = HostMemory()
    slot = CallBuffers(memory, 0, payload, 0, in_place=False)
    memory.reserve(slot.stop)
    request = slot.open()
    slot.fill(0)
    assert request.source.numpy().tobytes() == payload.input(0, 0).read().tobytes()
    right = read_joined(payload.output(0, 0)).view(np.int16)
    request.target.numpy().flat = right
    return slot, request, right


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_right_answer_is_by_logical_index(layout):
    slot, _, _ = after_a_right_call(layout)
    assert slot.is_right()


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - DENSE_LAYOUTS))
def test_writing_a_view_as_though_contiguous_is_wrong(layout):
    slot, request, right = after_a_right_call(layout)
    request.target.arena[request.target.at :][: right.nbytes] = right.view(np.uint8)
    assert not slot.is_right()


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize("layout", ["strided", "column"])
def test_a_change_between_the_elements_of_a_view_is_seen(layout, side):
    slot, request, _ = after_a_right_call(layout)
    view = getattr(request, side)
    view.arena[view.at + 2] ^= 1
    assert not slot.is_right()
    assert [(stray.start, stray.stop) for stray in slot.wrong_call().strays] == [(2, 3)]
