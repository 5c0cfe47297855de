"""The rank that reports: it hears every alarm, keeps the report on disk, and stops the job.

That is rank 0, or if it does not answer, the first rank that does.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from rankproof.comm.network import Silence
from rankproof.model.guard import GuardFinding, GuardReport
from rankproof.model.report import finding_lines
from rankproof.progress import Progress
from rankproof.text import printable
from rankproof.traffic.explain.non_finite import explain_non_finite, of_one_track
from rankproof.traffic.explain.roll import RollAnswer, ScriptEnding
from rankproof.traffic.explain.stalls import SECONDS_TO_SPEAK, Roll, Stall, explain_stall
from rankproof.traffic.job.messages import (
    Alarm,
    Announcement,
    AskRoll,
    Closing,
    FailureAlarm,
    FoundAlarm,
    GuardChannel,
    NanAlarm,
    StallAlarm,
    StandDownAlarm,
    WarningAlarm,
)
from rankproof.traffic.options import GuardOptions
from rankproof.traffic.totals import JobTotals
from rankproof.traffic.verdict import make_report
from rankproof.units import members

SECONDS_FOR_CALLBACKS = 10.0
_MOST_FINDINGS = 100
_MOST_WARNINGS = 10
# For the other ranks to end too, or to reach the call that they will wait in.
_SECONDS_BEFORE_THE_LAST_ROLL = 0.3
_LONGEST_PAUSE_IN_SAVING = 10.0
# A call that every rank made, and that fails sooner than this, was refused and did not hang.
_SECONDS_TO_REFUSE = 5.0


class JobReporter:
    """Every rank has one. It acts only on rank 0, or once it has had to take rank 0's place."""

    def __init__(
        self, channel: GuardChannel, options: GuardOptions, progress: Progress, totals: Callable[[], JobTotals]
    ) -> None:
        self.final: GuardReport | None = None
        self._channel, self._options, self._progress, self._totals = channel, options, progress, totals
        self._findings: list[GuardFinding] = []
        self._warnings: list[GuardFinding] = []
        self._stall: Stall | None = None
        self._nan_in_figures: GuardFinding | None = None
        """A warning until the job has ended without ever making an optimizer, and then a finding."""
        self._has_spoken_of_stall = False
        self._mute: set[int] = set()
        self._born = self._next_save = time.monotonic()
        self._turn = asyncio.Lock()

    @property
    def is_reporting(self) -> bool:
        """A long wait alone takes nothing from rank 0, which may only have been busy."""
        return self._channel.rank == 0 or bool(self._findings)

    async def hear(self, alarm: Alarm) -> None:
        async with self._turn:
            if self.final is not None:
                return
            match alarm:
                case FoundAlarm(finding):
                    await self._add(finding)
                case WarningAlarm(warning) if len(self._warnings) < _MOST_WARNINGS:
                    self._warnings.append(warning)
                    self._say("WARN", warning)
                case NanAlarm(in_figures=True):
                    self._nan_in_figures = self._nan_in_figures or self._explain_nan(await self._call_roll(), [], True)
                case NanAlarm(parameters) if not any(finding.kind == "not-finite" for finding in self._findings):
                    if nan := self._explain_nan(await self._call_roll(), parameters):
                        await self._add(nan)
                case StallAlarm():
                    await self._look_into_stall()
                case FailureAlarm(rank, ending):
                    await self._look_into_failure(rank, ending)
                case StandDownAlarm(rank, reason, details):
                    report = self._report(f"the guard stood down, and the job went on: on rank {rank}, {reason}")
                    await self._close(replace(report, stood_down=True, notes=(*report.notes, *details)))

    def keep_current(self) -> None:
        """Save the report so far: often at first, and then every few seconds."""
        if self.is_reporting and self.final is None and (now := time.monotonic()) >= self._next_save:
            self._next_save = now + min(max(now - self._born, 1.0), _LONGEST_PAUSE_IN_SAVING)
            self._keep()

    async def finish(self, doubt: str, *notes: str) -> None:
        """Make the report final, since this rank is about to exit."""
        async with self._turn:
            if self.is_reporting and self.final is None:
                self._stall = None
                if self._nan_in_figures and not self._totals().trains:
                    self._findings, self._nan_in_figures = [*self._findings, self._nan_in_figures], None
                report = self._report(doubt)
                await self._close(replace(report, notes=(*report.notes, *notes)), tells=bool(doubt or notes))

    async def _add(self, finding: GuardFinding, *, may_stop: bool = True) -> None:
        if len(self._findings) >= _MOST_FINDINGS:
            return
        self._findings.append(finding)
        stops = self._options.stop and may_stop
        self._keep()
        if may_stop and not stops:
            self._say("FAIL", finding)
        await self._channel.ask_each(self._listeners(), Announcement(finding, stops), SECONDS_FOR_CALLBACKS)
        if stops:
            report = self._report()
            await self._close(replace(report, was_stopped=True, summary=f"{report.summary}; the job was stopped"))

    async def _look_into_stall(self) -> None:
        stall = explain_stall(await self._call_roll(), self._channel.hosts)
        timeout = self._options.timeout
        if stall is not None and (stall.cannot_end or (timeout is not None and stall.seconds >= timeout)):
            self._stall = None
            if not any(known.kind == stall.finding.kind for known in self._findings):
                await self._add(stall.finding)
            return
        self._stall = stall
        if stall is not None and stall.seconds >= SECONDS_TO_SPEAK and not self._has_spoken_of_stall:
            self._say("WARN", stall.finding)
        self._has_spoken_of_stall = stall is not None and stall.seconds >= SECONDS_TO_SPEAK
        if self.is_reporting:
            self._keep()

    async def _look_into_failure(self, rank: int, ending: ScriptEnding) -> None:
        """The job is about to die of a script's error. That is a finding only if a wait has failed."""
        await asyncio.sleep(_SECONDS_BEFORE_THE_LAST_ROLL)
        roll, self._stall = await self._call_roll(), None
        stall = explain_stall(roll, self._channel.hosts, has_failed_script=True)
        if stall is not None and stall.has_failed and (stall.finding.missing or stall.finding.kind != "hang"):
            await self._add(stall.finding, may_stop=False)
        elif stall is not None and (stall.finding.missing or stall.seconds >= _SECONDS_TO_REFUSE):
            self._warnings.append(stall.finding)
        if not self._findings and (nan := self._explain_nan(roll, [])):
            self._warnings.append(nan)
        await self._close(replace(self._report(f"on rank {rank}, {ending.text}"), script_status=ending.status))

    async def _call_roll(self) -> Roll:
        replies = await self._channel.ask_each(range(self._channel.size), AskRoll())
        self._mute = {rank for rank, reply in enumerate(replies) if reply is Silence.MUTE}
        ended = set(members(self._totals().ended))
        roll: dict[int, RollAnswer | Silence] = {}
        for rank, reply in enumerate(replies):
            if isinstance(reply, RollAnswer):
                roll[rank] = reply
            else:
                roll[rank] = RollAnswer(ending=ScriptEnding()) if rank in ended else Silence(reply)
        return roll

    def _listeners(self) -> list[int]:
        """The ranks that are worth waiting for."""
        return [rank for rank in range(self._channel.size) if rank not in self._mute]

    def _explain_nan(self, roll: Roll, parameters: list[str], in_figures: bool = False) -> GuardFinding | None:
        answers = {rank: answer for rank, answer in roll.items() if isinstance(answer, RollAnswer)}
        non_finite = {rank: of_one_track(answer.non_finite, in_figures) for rank, answer in answers.items()}
        return explain_non_finite(non_finite, self._channel.hosts, parameters, self._options.every)

    def _report(self, doubt: str = "") -> GuardReport:
        stall = self._stall.finding if self._stall else None
        warnings = [*self._warnings, *filter(None, (stall, self._nan_in_figures))]
        report = make_report(self._channel.size, self._totals(), self._findings, warnings, doubt)
        return replace(report, group_id=self._channel.network.public_id)

    def _keep(self) -> None:
        self._progress.keep(replace(self._report("the job is still running, or was killed"), is_final=False))

    async def _close(self, report: GuardReport, *, tells: bool = True) -> None:
        self.final = report
        self._progress.finish(report)
        # This rank last, since it may exit at the word.
        others = [rank for rank in self._listeners() if rank != self._channel.rank] if tells else []
        await self._channel.ask_each(others, Closing(report.was_stopped))
        await self._channel.ask(self._channel.rank, Closing(report.was_stopped))

    def _say(self, word: str, finding: GuardFinding) -> None:
        lines = [f"rankproof guard: {word}  {printable(finding.title)}", *finding_lines(finding)]
        self._progress.say("\n  ".join(lines))
