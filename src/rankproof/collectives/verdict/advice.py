"""What usually lies behind a fault that needs a pace or a value. It is a hint from reported bugs, and says so."""

from collections.abc import Iterator

from rankproof.collectives.diagnose.causes import Cause
from rankproof.model.cases import PATTERN_VALUES, Case

_EXIT_BARRIER = (
    "a missing exit barrier: a fast rank starts its next call in a buffer that a slower one is still reading; "
    "or the call returns while its input is still being read"
)
_ENTRY_BARRIER = "a missing entry barrier: a rank reads a buffer before its peer has written this call's data there"
_BY_PACE = {
    "burst": (
        "a buffer or flag that one call is still using when the next begins, as without an exit barrier; or an "
        "address kept from an earlier call, since each call of a burst has buffers of its own"
    ),
    "burst-overwrite": (
        "a call that returns while its input is still being read: it needs an exit barrier, or a copy of the input"
    ),
    "skewed": "a missing entry barrier, or a wait that gives up and takes what is there",
    "burst-skewed": "a rank that runs one call ahead, with too few buffers to keep the calls apart",
}
_MIXED = "a buffer, flag or size that is kept from an earlier call, and was set up or cleared for that one only"
_FLAG = "that bit pattern serves as a flag, such as for a slot that is still empty, and real data holds it too"
_THROUGH_FLOATS = "the data passes through floating-point registers or arithmetic, which changes such values"
_RUNS = "runs of one value are skipped or compressed, and are not restored"


def usual_cause(cause: Cause, *, is_users: bool) -> Iterator[str]:
    """A line for a finding of wrong data, if what it needs in order to show points to a cause."""
    case, facts = cause.example.failure.case, cause.shape.facts if cause.shape else {}
    explanation, hint = cause.explanation, None
    if cause.kind == "value-changed" and explanation:
        hint = _FLAG if "word" in explanation.particulars else _THROUGH_FLOATS
    elif cause.kind == "overtaken" and not case.overwrites_input:
        hint = _EXIT_BARRIER
    elif case.pace != "steady" and "pace" in facts:
        hint = _MIXED if case.partner else _BY_PACE[case.pace]
    elif case.values in ("runs", "zeros") and "axes" in facts:
        hint = _RUNS
    elif is_users and cause.kind == "stale" and facts.get("wrong_calls") != facts.get("calls"):
        hint = _ENTRY_BARRIER
    if hint:
        yield f"usual cause: {hint}"


def usual_cause_of_halt(case: Case) -> Iterator[str]:
    """The same for a hang or a crash, which cannot be tried again in a plainer case."""
    if case.pace != "steady":
        yield f"if --pace steady passes, the usual cause is {_MIXED if case.partner else _BY_PACE[case.pace]}"
    elif case.values == "zeros":
        yield "this data is all zeros, which may be taken for a slot that is still empty"
    elif case.values in PATTERN_VALUES:
        yield "this data holds zeros, all ones, the sign bit alone and NaNs: one of them may be taken for a flag"
