import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.evidence import Trial
from rankproof.collectives.tokens import Replay, decode, encode
from rankproof.errors import UsageError
from rankproof.model.cases import LAYOUTS, Case

SAMPLE = Replay(
    "mpi",
    3,
    (
        Trial(Case("all_gather", "uint8", 77), 1, 5, 40),
        Trial(Case("reduce", "float32", 8193, "max", 1, (2, 0), input_layout="column", mode="persistent"), 64, 5, 41),
    ),
    {"device": "cpu"},
)
STORED_V1 = "rp1-sqaaheuwaecsqcqujxoaaecaauuq2e6neaaseajwgiwdtktqmvzhg2ltorsw45gcykjaeaebuzsgk5tjmns2gy3qowh4mfew"

CASES = st.builds(
    Case,
    st.just("all_to_all"),
    st.sampled_from(["int32", "float8_e5m2"]),
    st.integers(0, 2**40),
    root=st.integers(0, 4095),
    group=st.sampled_from([None, (3, 1, 2)]),
    output_layout=st.sampled_from(LAYOUTS),
    api=st.sampled_from(["plain", "a-later-api"]),
    uneven=st.booleans(),
)


def test_a_stored_version_1_token_still_opens_whole():
    assert decode(STORED_V1) == SAMPLE


@given(CASES, st.integers(1, 10**6), st.integers(0, 2**64 - 1))
def test_a_token_holds_everything_about_its_calls(case, calls, seed):
    replay = Replay("gloo", 4, (Trial(case, calls, seed, 12),))
    assert decode(encode(replay)) == replay


def test_a_plain_findings_token_is_short():
    assert len(encode(Replay("mpi", 3, (Trial(Case("all_reduce", "int32", 8193, "sum"), 300, 0, 280),)))) <= 48


def test_a_token_survives_a_chat_window():
    assert decode(f" `{STORED_V1[:30].upper()}\r\n  {STORED_V1[30:]}`\n") == SAMPLE


def test_every_slip_of_one_character_is_refused():
    for at, character in enumerate(STORED_V1):
        for slip in ("", "a" if character != "a" else "b", "0", "é", character * 2):
            with pytest.raises(UsageError):
                decode(STORED_V1[:at] + slip + STORED_V1[at + 1 :])


def test_a_newer_token_says_so():
    with pytest.raises(UsageError, match="version 2"):
        decode(STORED_V1.replace("rp1", "rp2"))
    with pytest.raises(UsageError, match="does not know"):
        decode(encode(Replay("mpi", 2, (Trial(Case("all_scan", "int32", 1), 1),))))
