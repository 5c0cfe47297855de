"""Tallies this rank's calls, and judges those of the series that it is the first of."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from typing import Any

from rankproof.traffic.checks.calls import SUMMING, CallSeries, ReplicaComparison, WatchedCall
from rankproof.traffic.checks.tallies import CallTally, Judgement, NonFinite, judge_tally, tally_call
from rankproof.traffic.checks.tree import AllClear, TallyBatch, TallyTree
from rankproof.traffic.explain.evidence import CallEvidence, evidence_of
from rankproof.traffic.explain.non_finite import entry_of, of_one_track
from rankproof.traffic.explain.replicas import ReplicaHistory, explain_replicas
from rankproof.traffic.explain.roll import NonFiniteCall
from rankproof.traffic.explain.wrong_calls import explain_call
from rankproof.traffic.job.log import CallLog
from rankproof.traffic.job.messages import Alarm, AskEvidence, FoundAlarm, GuardChannel, NanAlarm, WarningAlarm
from rankproof.traffic.options import GuardOptions
from rankproof.traffic.totals import CoverageCounter

# An infinity may take a step or two to become a NaN in the weights.
_STEPS_REMEMBERED = 4
_MOST_INQUIRIES = 64
# In each series. A member with no optimizer answers none, and each holds copies of the small parameters.
_MOST_OPEN_COMPARISONS = 32

Background = Callable[[Coroutine[Any, Any, None]], None]
RaiseAlarm = Callable[[Alarm], Coroutine[Any, Any, None]]


class CallChecker:
    """Passes tallies up their trees, and asks for evidence if one does not cancel. It runs on the guard's thread."""

    def __init__(
        self, log: CallLog, channel: GuardChannel, options: GuardOptions, start: Background, raise_alarm: RaiseAlarm
    ) -> None:
        self.counter = CoverageCounter()
        self.non_finite: list[NonFiniteCall] = []
        self._log, self._channel, self._options = log, channel, options
        self._start, self._raise_alarm = start, raise_alarm
        self._tree = TallyTree(self._judge, self._count_lost)
        self._histories: dict[CallSeries, ReplicaHistory] = defaultdict(ReplicaHistory)
        self._comparisons: dict[CallSeries, deque[int]] = defaultdict(deque)
        """The numbers of each series' latest comparisons of replicas."""
        self._asked: set[tuple[str, str]] = set()
        """The ops and sites that have had their inquiry."""
        self._overdue: set[WatchedCall] = set()
        self._changed = asyncio.Event()
        self._inquiries = 0
        self._withheld: list[WatchedCall] = []
        self._has_raised_nan = self._has_warned_of_nan = False
        self._harmless_infinities: set[str] = set()
        """The sites whose infinities have once left the weights finite."""

    def digest(self) -> None:
        """Tally the calls that have finished, and send what is due."""
        while self._log.finished:
            call = self._log.finished.popleft()
            if call.is_sampled:
                tally, values = tally_call(call)
                self._tree.add(call.series.key, tally, call)
                if call.comparison:
                    self._limit_open_comparisons(call)
                if values is not None:
                    self._note_non_finite(call, values)
            elif call.series.parent is None:
                self._count(call, Judgement(False, "none", f"outside the sample of one in {self._options.every}"))
        self._send()

    def receive(self, message: TallyBatch | AllClear) -> None:
        self._tree.receive(message)
        self._send()

    def evidence(self, question: AskEvidence) -> CallEvidence | None:
        call = self._tree.find(question.series, question.number)
        return None if call is None else evidence_of(call)

    async def settle(self, is_due: Callable[[WatchedCall], bool], seconds: float) -> bool:
        """Wait until these of this rank's calls are known to be right. False if that takes too long."""
        self.digest()
        try:
            async with asyncio.timeout(seconds):
                while self._must_wait(is_due):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            self._overdue = {call for call in self._tree.open_calls() if is_due(call) or call in self._overdue}
            return False
        return True

    def wake(self) -> None:
        """Have `settle` look again."""
        self._changed.set()

    def give_up(self) -> None:
        """Count the calls that are still open as lost."""
        self._tree.give_up_all()

    def has_non_finite_before(self, step: int) -> bool:
        """Whether the weights must be looked at, for what the calls before this step carried."""
        return not self._has_raised_nan and any(self._may_harm(seen) for seen in self.non_finite if seen.step < step)

    async def judge_non_finite(self, step: int, parameters: list[str]) -> None:
        """Decide on the calls before this step, given the weights that are no longer finite."""
        if parameters:
            self._has_raised_nan = True
            await self._raise_alarm(NanAlarm(parameters))
            return
        earlier = [seen for seen in self.non_finite if seen.step < step]
        if entry := entry_of(earlier):
            self._log.notes[f"NaNs entered {entry.op} at {entry.site}, and did not reach the weights"] = None
        self._harmless_infinities |= {seen.site for seen in earlier if not seen.is_figures}
        self.non_finite = [seen for seen in self.non_finite if seen.step >= step]

    def _may_harm(self, seen: NonFiniteCall) -> bool:
        """Some jobs send infinities in every step, and the weights are not searched each time for those."""
        if "nan" in seen.values.gave or "nan" in seen.values.got:
            return True
        return not seen.is_figures and seen.site not in self._harmless_infinities

    def _must_wait(self, is_due: Callable[[WatchedCall], bool]) -> bool:
        if self._log.is_halted or not self._log.is_active:
            return False
        return self._inquiries > 0 or any(
            is_due(call) and call not in self._overdue for call in self._tree.open_calls()
        )

    def _send(self) -> None:
        for rank, message in self._tree.take_outgoing():
            self._channel.post(rank, message)
        self.wake()

    def _limit_open_comparisons(self, call: WatchedCall) -> None:
        (numbers := self._comparisons[call.series]).append(call.number)
        if len(numbers) > _MOST_OPEN_COMPARISONS:
            self._tree.give_up(call.series.key, numbers.popleft())

    def _note_non_finite(self, call: WatchedCall, values: NonFinite) -> None:
        is_figures = call.blocking is not None and call.blocking.length == 1
        key = (values, call.step, call.site, is_figures)
        if not any((seen.values, seen.step, seen.site, seen.is_figures) == key for seen in self.non_finite):
            recent = [seen for seen in self.non_finite if seen.step > call.step - _STEPS_REMEMBERED]
            where = (call.form.op, call.number, call.step, call.site, call.started, call.ended)
            self.non_finite = [*recent, NonFiniteCall(values, *where, is_figures)]
        # With no optimizer there is no loss scaler either, and no weights to show whether the NaN did harm.
        is_fault = not self._log.step and "nan" in values.gave and call.form.op in SUMMING
        if not is_fault or self._has_raised_nan or not entry_of(of_one_track(self.non_finite, is_figures)):
            return
        if not is_figures:
            self._has_raised_nan = True
            self._start_inquiry(self._raise_alarm(NanAlarm([])))
        elif not self._has_warned_of_nan:
            self._has_warned_of_nan = True
            self._start_inquiry(self._raise_alarm(NanAlarm([], in_figures=True)))

    def _judge(self, call: WatchedCall, tally: CallTally) -> None:
        if call.comparison:
            self._judge_replicas(call, call.comparison, tally)
            return
        judgement, subject = judge_tally(call, tally), (call.form.op, call.site)
        if not judgement.is_wrong:
            self._count(call, judgement, tally.bytes)
        elif subject in self._asked or len(self._asked) >= _MOST_INQUIRIES:
            self.counter.failed += 1
        else:
            self._asked.add(subject)
            self._start_inquiry(self._inquire_into_call(call))
        self._clear(call)

    def _judge_replicas(self, call: WatchedCall, comparison: ReplicaComparison, tally: CallTally) -> None:
        if tally.form is None or tally.unchecked:
            if comparison.basis == "declared":
                reason = tally.unchecked or "the ranks have other parameters, or have made other numbers of steps"
                self._count(call, Judgement(False, "none", reason))
            self._clear(call)
            return
        history = self._histories[call.series]
        differing = {index for index, balance in enumerate(tally.balances) if balance}
        if parted := history.learn(comparison, [digest.checksums()[0] for digest in call.outputs], differing):
            replicas = len(parted) + len(history.replicas)
            self._start_inquiry(self._inquire_into_replicas(call, comparison, parted, replicas))
        elif history.parted:
            self._count(call, Judgement(False, "none", "some have parted, and only the rest were compared"))
        elif history.replicas:
            size = sum(call.outputs[index].piece_bytes for index in history.replicas)
            self._count(call, Judgement(), size * len(call.series.members))
        self._clear(call)

    async def _inquire_into_call(self, call: WatchedCall) -> None:
        finding = explain_call(call, await self._gather_evidence(call), self._channel.hosts)
        self.counter.failed += 1
        await self._raise_alarm(FoundAlarm(finding))

    async def _inquire_into_replicas(
        self, call: WatchedCall, comparison: ReplicaComparison, parted: list[int], replicas: int
    ) -> None:
        evidence = await self._gather_evidence(call)
        finding = explain_replicas(call, comparison, evidence, parted, replicas, self._channel.hosts)
        if finding is None:
            self._histories[call.series].distrust()
            self._log.notes["at times the ranks trained apart, and their weights were then not compared"] = None
        elif comparison.may_drift:
            await self._raise_alarm(WarningAlarm(finding))
        else:
            self.counter.failed += 1
            await self._raise_alarm(FoundAlarm(finding))

    async def _gather_evidence(self, call: WatchedCall) -> dict[int, CallEvidence]:
        """By place, from the ranks that answer."""
        replies = await self._channel.ask_each(call.series.members, AskEvidence(call.series.key, call.number))
        evidence = {place: reply for place, reply in enumerate(replies) if isinstance(reply, CallEvidence)}
        return evidence | {0: evidence_of(call)}

    def _start_inquiry(self, inquiry: Coroutine[Any, Any, None]) -> None:
        """Give no all-clear until this has ended, so that no rank gets far past a fault."""

        async def follow() -> None:
            await inquiry
            self._inquiries -= 1
            withheld, self._withheld = self._withheld, []
            for call in withheld:
                self._clear(call)
            self._send()

        self._inquiries += 1
        self._start(follow())

    def _clear(self, call: WatchedCall) -> None:
        if self._inquiries:
            self._withheld.append(call)
        else:
            self._tree.clear(call.series.key, call.number)

    def _count(self, call: WatchedCall, judgement: Judgement, size: int = 0) -> None:
        if call.form.op != "barrier":
            self.counter.count(call.form.op, judgement, size)

    def _count_lost(self, call: WatchedCall) -> None:
        if call.unchecked:
            self._count(call, Judgement(False, "none", call.unchecked))
        elif call.comparison is None:
            self.counter.lost += 1
        elif call.comparison.basis == "declared":
            self._count(call, Judgement(False, "none", "some rank made no step at that point"))
