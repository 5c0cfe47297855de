import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.tokens import Replay, decode, encode
from rankproof.errors import UsageError
from rankproof.model.cases import LAYOUTS, PACES, PATTERN_VALUES, Case, Partner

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
    values=st.sampled_from(["whole", *PATTERN_VALUES]),
    pace=st.sampled_from(list(PACES)),
)


def test_a_stored_version_1_token_still_opens_whole():
    assert decode(STORED_V1) == SAMPLE


def test_a_token_of_the_first_release_sends_the_bytes_that_it_sent_then():
    trials = decode(
        "rp1-sqaahf4xaicsqciszuqacimwaicsucquzyaacelrs4baklalcxgqclbbtmbaklqqcng4aabsgiwzqaqfgagrqcjcakmaebjsbqpdfqabtm"
        "baknajcyuccabsgixibrm3ejgq"
    ).trials
    sent = hashlib.sha256()
    for trial in trials:
        for serial in range(trial.serial, trial.serial + trial.calls):
            for rank in range(3):
                sent.update(Payload(trial.case, trial.seed, 3).input(serial, rank).read().tobytes())
    assert {trial.case.pace for trial in trials} == {"steady"}
    assert sent.hexdigest() == "d3843e9a6c8fd295cd4858eb1f322c590b22aa42c9bad3ebe81ed0c8d6f5998c"


def test_a_token_holds_a_mixed_burst_and_a_users_function():
    case = Case("all_reduce", "int32", 4, "sum", pace="burst", partner=Partner("all_gather", 4096))
    replay = Replay("mpi", 2, (Trial(case, 3, 0, 16),), {"all_reduce": "kernels:fused", "device": "cpu"})
    assert decode(encode(replay)) == replay
    assert (replay.calls, replay.library_settings) == ({"all_reduce": "kernels:fused"}, {"device": "cpu"})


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
