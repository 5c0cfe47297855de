"""What the ranks' guards say to each other, and the channel that carries it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

import msgspec

from rankproof.comm.network import PeerNetwork, Silence
from rankproof.model.guard import GuardFinding
from rankproof.model.hosts import Hosts
from rankproof.traffic.checks.tree import AllClear, TallyBatch
from rankproof.traffic.explain.evidence import CallEvidence
from rankproof.traffic.explain.roll import RollAnswer, ScriptEnding
from rankproof.traffic.totals import JobTotals

SECONDS_TO_ANSWER = 2.0


class _GuardMessage(msgspec.Struct, tag=True, array_like=True):
    pass


class Acknowledged(_GuardMessage):
    """The answer to what needs no other. As a question, it asks whether a rank is there."""


class SubtreeTotals(_GuardMessage):
    """From a rank to its parent in the job's tree."""

    rank: int
    totals: JobTotals
    is_last: bool


class AskEvidence(_GuardMessage):
    series: str
    number: int


class AskRoll(_GuardMessage):
    pass


# The alarms go to the rank that reports.


class FoundAlarm(_GuardMessage):
    finding: GuardFinding


class WarningAlarm(_GuardMessage):
    """What would be a finding, if a healthy job could not show it too."""

    warning: GuardFinding


class NanAlarm(_GuardMessage):
    parameters: list[str]
    in_figures: bool = False
    """Whether it has only entered a few figures, in a job that has made no optimizer so far."""


class StallAlarm(_GuardMessage):
    """A wait has grown long, or has ended after all."""


class FailureAlarm(_GuardMessage):
    rank: int
    ending: ScriptEnding


class StandDownAlarm(_GuardMessage):
    rank: int
    reason: str
    details: tuple[str, ...]


# These come from it.


class Announcement(_GuardMessage):
    finding: GuardFinding
    stops: bool


class Closing(_GuardMessage):
    """The report is final, and nothing more is checked."""

    stops: bool


Alarm = FoundAlarm | WarningAlarm | NanAlarm | StallAlarm | FailureAlarm | StandDownAlarm
Question = Acknowledged | AskEvidence | AskRoll | Alarm | Announcement | Closing
Reply = Acknowledged | CallEvidence | RollAnswer
Posted = TallyBatch | AllClear | SubtreeTotals

_INCOMING = msgspec.msgpack.Decoder[Question | Posted](Question | Posted)
_REPLIES = msgspec.msgpack.Decoder[Reply](Reply)


class GuardChannel:
    """This rank's place in the job, and typed messages to the others."""

    def __init__(self, rank: int, hosts: Hosts, network: PeerNetwork) -> None:
        self.rank, self.size, self.hosts, self.network = rank, len(hosts.names), hosts, network

    async def serve(self, handle: Callable[[Question | Posted], Awaitable[Reply | None]]) -> None:
        async def handle_bytes(body: bytes) -> bytes | None:
            reply = await handle(_INCOMING.decode(body))
            return None if reply is None else msgspec.msgpack.encode(reply)

        await self.network.serve(handle_bytes)

    def post(self, rank: int, message: Posted) -> None:
        self.network.post(rank, msgspec.msgpack.encode(message))

    async def ask(self, rank: int, question: Question, seconds: float = SECONDS_TO_ANSWER) -> Reply | Silence:
        reply = await self.network.ask(rank, msgspec.msgpack.encode(question), seconds)
        return reply if isinstance(reply, Silence) else _REPLIES.decode(reply)

    async def ask_each(
        self, ranks: Iterable[int], question: Question, seconds: float = SECONDS_TO_ANSWER
    ) -> list[Reply | Silence]:
        return await asyncio.gather(*(self.ask(rank, question, seconds) for rank in ranks))
