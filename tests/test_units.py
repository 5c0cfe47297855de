from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.errors import UsageError, choose
from rankproof.units import exact_size, members, name_ranks, parse_duration, parse_size, spans_of


@pytest.mark.parametrize(
    ("text", "size"),
    [("4", 4), (0, 0), ("32KiB", 32768), (" 32 kib ", 32768), ("8M", 8 << 20), ("1.5MiB", 3 << 19), ("2MB", 2_000_000)],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-4", "4.5", "32XB", "KiB", "1e9", "nan", "9" * 5000])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UsageError, match="is not a size"):
        parse_size(text)


def test_durations_add_their_parts_and_must_be_positive():
    assert [parse_duration(text) for text in ("10m", "1h30m", "2.5", 3, "500ms")] == [600, 5400, 2.5, 3, 0.5]
    for text in ("0", "-1", "soon", "10x", "inf", "1" * 39 + "!"):
        with pytest.raises(UsageError, match="length of time"):
            parse_duration(text)


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("value", ["soon", None, True, b"4", [4], Path("4")])
def test_a_bad_value_or_type_is_refused_under_the_name_of_its_flag(parse, value):
    with pytest.raises(UsageError, match=r"^--limit: .* is not a"):
        parse(value, "--limit")


def test_a_choice_of_the_wrong_type_is_bad_usage():
    with pytest.raises(UsageError, match="profile must be a string"):
        choose("profile", 3, ("quick",))


def test_a_size_beside_a_switch_shows_how_far_off_it_is():
    assert [exact_size(size) for size in (32772, 1048572, 4096, 100)] == ["32 KiB + 4", "1 MiB - 4", "4 KiB", "100 B"]


@given(st.sets(st.integers(0, 99)))
def test_spans_hold_exactly_their_members(numbers):
    assert members(spans_of(numbers)) == tuple(sorted(numbers))


def test_ranks_are_named_in_runs():
    assert [name_ranks(ranks) for ranks in ([2], [0, 1], [0, 1, 2, 3, 9])] == ["rank 2", "ranks 0, 1", "ranks 0..3, 9"]
