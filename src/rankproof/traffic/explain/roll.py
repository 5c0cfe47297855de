"""What each rank says of itself in a roll call."""

import msgspec

from rankproof.traffic.checks.calls import CallForm
from rankproof.traffic.checks.tallies import NonFinite
from rankproof.units import Spans


class ScriptEnding(msgspec.Struct, frozen=True):
    status: int = 0
    text: str = "the script has ended"


class WaitingCall(msgspec.Struct):
    series: str
    members: Spans
    number: int
    form: CallForm
    op: str
    """As this rank would say it: `send` or `recv` for the form's `send_recv`."""
    step: int
    site: str
    seconds: float
    blocks: bool
    """Whether the script can do nothing else until the call ends."""
    error: str = ""
    """What the library raised, if the wait has ended so."""


class NonFiniteCall(msgspec.Struct):
    """A call in which a rank met values that are not finite."""

    values: NonFinite
    op: str
    number: int
    step: int
    site: str
    started: float
    ended: float
    is_figures: bool
    """Whether the call only added up a few figures, as of a metric."""


class RollAnswer(msgspec.Struct, tag=True, array_like=True):
    waits: list[WaitingCall] = []
    issued: dict[str, int] = {}
    """For each series, how many calls it has made."""
    site: str = ""
    """Where its main thread is."""
    ending: ScriptEnding | None = None
    non_finite: list[NonFiniteCall] = []
