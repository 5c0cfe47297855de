"""The least-squares fit, on gradients whose shares are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.gradients.checks.shares import fit
from rankproof.gradients.records import End, Trace, frame_record


def sources(seed, microbatches):
    generator = np.random.default_rng(seed)
    return [
        generator.normal(size=(size, microbatches)) * 10.0 ** generator.integers(-4, 3) for size in (64, 32, 90, 40)
    ]


@given(st.integers(0, 99), st.lists(st.sampled_from([0.125, 0.3, 0.5, 1, 4]), min_size=1, max_size=8))
def test_each_microbatchs_share_is_recovered(seed, shares):
    columns = sources(seed, len(shares))
    found = fit(columns, [each @ shares for each in columns], [True] * 4)
    assert found.shares == pytest.approx(shares, rel=1e-4)


@given(st.integers(0, 99), st.sampled_from([0.5, 2, 8]))
def test_an_experts_scale_does_not_bend_the_shares(seed, scale):
    columns, shares, scales = sources(seed, 3), np.array([0.2, 0.3, 0.5]), [1, 1, scale, scale]
    found = fit(columns, [c @ shares * s for c, s in zip(columns, scales, strict=True)], [True, True, False, False])
    assert found.shares == pytest.approx(shares, rel=1e-4)
    assert found.scales == pytest.approx(scales, rel=1e-4)


@given(st.integers(0, 99))
def test_a_gradient_that_is_no_sum_of_the_microbatches_is_not_explained(seed):
    columns = sources(seed, 4)
    assert not fit(columns, [np.sign(each.sum(axis=1)) for each in columns], [True] * 4).holds


@given(st.integers(1, 40))
def test_records_survive_being_read_in_any_pieces(size):
    data, trace = frame_record(End(how="crashed", text="why")), Trace(0)
    for start in range(0, len(data), size):
        trace.feed(data[start : start + size])
    assert trace.end == End(how="crashed", text="why")
