"""When the derivative's ratios count as one factor."""

from hypothesis import given
from hypothesis import strategies as st

from rankproof.gradients.checks.slopes import SlopeRatio, _common_factor

FACTORS = st.sampled_from([1 / 12, 1 / 4, 1 / 2, 1.0, 2.0, 6.0])
NOISE = st.lists(st.floats(-0.009, 0.009), min_size=2, max_size=8)


def ratios(values):
    return [SlopeRatio(step, (), value, 0.01) for step, value in enumerate(values)]


@given(FACTORS, NOISE)
def test_ratios_within_their_error_give_the_round_factor(factor, noise):
    assert _common_factor(ratios(factor * (1 + error) for error in noise)) == factor


@given(FACTORS, NOISE, st.sampled_from([-1, 0.5, 0.95, 1.05, 2]))
def test_one_group_that_is_off_leaves_no_common_factor(factor, noise, off):
    assert _common_factor(ratios([*(factor * (1 + error) for error in noise), factor * off])) is None


def test_a_factor_that_is_no_count_is_not_rounded():
    assert _common_factor(ratios([0.43, 0.43])) == 0.43
