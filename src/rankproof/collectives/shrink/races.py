"""One race is one finding, although what it leaves in a buffer depends on the moment at which it strikes."""

from rankproof.collectives.diagnose.causes import UNEXPLAINED, Cause

# What a buffer may hold when it is read too early or too late.
_LEFT_BY_A_RACE = ("overtaken", "stale", "unwritten", "misplaced", "miscounted", "zeroed", UNEXPLAINED)


def fold_into_races(causes: list[Cause]) -> None:
    """Give a race the failures of each other cause in its ops that comes and goes, and that it could have made."""
    for race in [cause for cause in causes if _is_race(cause)]:
        if race not in causes:
            continue
        for other in [cause for cause in causes if cause is not race and cause.kind in _LEFT_BY_A_RACE]:
            if _ops(other) <= _ops(race) and (_is_race(other) or _comes_and_goes(other)):
                race.shown = race.example
                race.failures += other.failures
                causes.remove(other)


def _is_race(cause: Cause) -> bool:
    needs_a_pace = cause.shape is not None and cause.shape.facts.get("pace", "steady") != "steady"
    return cause.kind == "overtaken" or (needs_a_pace and cause.kind in _LEFT_BY_A_RACE)


def _comes_and_goes(cause: Cause) -> bool:
    """By the further calls of its example, or if there was no time for those, by the sweep's own."""
    facts = cause.shape.facts if cause.shape else {}
    if "calls" in facts and cause.example.failure.case.pace == "steady":
        return facts["wrong_calls"] != facts["calls"]
    return all(failure.case.pace != "steady" or failure.wrong_calls < failure.calls for failure in cause.failures)


def _ops(cause: Cause) -> set[str]:
    return {failure.case.op for failure in cause.failures}
