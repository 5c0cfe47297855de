"""The simulated ranks. Each has the buffers, the checks and the diagnosis of a real one."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from rankproof.backends.protocol import Request
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import BatchResult, Explanation, Failure, Halt, Observation, Trial
from rankproof.collectives.job.halts import INTERRUPTED, explain_crash, explain_stall
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.run.buffers import CallBuffers
from rankproof.collectives.run.memory import HostMemory
from rankproof.collectives.run.runner import HaltError
from rankproof.collectives.sim.cluster import Cluster
from rankproof.collectives.sim.fault import PlantedFault
from rankproof.collectives.sim.mechanisms import ABSENT, ERROR_TEXT, KILLED, RAISED, STUCK, StopError
from rankproof.collectives.sim.peers import DrawnPeers, HeldPeers, Peers, read_view
from rankproof.collectives.sim.sabotage import SabotagedCall, Saboteur
from rankproof.jobs.heartbeat import Phase, RankState
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.units import Spans, members, merge_spans, spans_of

EVERY_RANK_UP_TO = 32
"""In a larger group, one rank stands for those that no fault reaches, and two for those that a fault does."""
_MOST_DIAGNOSED = 4


@dataclass(slots=True)
class _SimulatedRank:
    place: int
    buffers: CallBuffers
    request: Request


@dataclass(frozen=True, slots=True)
class _Cohort:
    """World ranks that the faults treat alike, and those of them that are computed."""

    ranks: Spans
    computed: list[_SimulatedRank]


class SimRunner:
    """The `Runner` of a simulated cluster, which computes its ranks one after another in this process."""

    def __init__(
        self,
        cluster: Cluster,
        faults: Sequence[PlantedFault],
        diagnoser: Diagnoser,
        timeout: float,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        self.capabilities, self.library = cluster, cluster.library
        self._saboteur = Saboteur(faults, cluster)
        self._diagnoser, self._timeout, self._interrupted = diagnoser, timeout, interrupted
        self._memories: defaultdict[int, HostMemory] = defaultdict(HostMemory)
        self._results: dict[Spans, BatchResult] = {}

    @property
    def pending(self) -> list[Failure]:
        """The failures of the batch that a halt cut short."""
        return [failure for result in self._results.values() for failure in result.failures.values()]

    def run(self, trials: Sequence[Trial]) -> BatchResult:
        started, explained = time.monotonic(), self._diagnoser.seconds
        shared = BatchResult(len(trials))
        self._results = {}
        for index, trial in enumerate(trials):
            if reason := self.capabilities.why_unsupported(trial.case):
                shared.refusals[index] = reason
                continue
            self._run_trial(trial, index, shared)
            if shared.errors:
                break
        shared.seconds, shared.explain_seconds = time.monotonic() - started, self._diagnoser.seconds - explained
        merged = reduce(BatchResult.merge, self._results.values(), shared)
        self._results = {}
        return merged

    def release_groups(self) -> None:
        """A simulated group holds nothing."""

    def _run_trial(self, trial: Trial, index: int, shared: BatchResult) -> None:
        case = trial.case
        payload = Payload(case, trial.seed, self.capabilities.size)
        cohorts = self._form_cohorts(payload)
        ranks = [rank for cohort in cohorts for rank in cohort.computed]
        self._diagnoser.remember(trial)
        diagnosed = 0
        for serial in range(trial.serial, trial.serial + trial.calls * case.depth):
            if self._interrupted():
                raise HaltError(INTERRUPTED)
            for rank in ranks:
                rank.buffers.fill(serial)
            call, peers = self._saboteur.begin(case), _peers(payload, serial, ranks)
            if call.striking and (stops := self._find_stops(call, cohorts, peers)):
                self._stop(trial, index, serial, stops, shared)
                return
            for rank in ranks:
                self._saboteur.deliver(call, rank.place, rank.request, peers)
            wrong = [(cohort, [rank for rank in cohort.computed if not rank.buffers.is_right()]) for cohort in cohorts]
            if wrong := [item for item in wrong if item[1]]:
                diagnose = self._diagnoser.wants(trial, diagnosed)
                if diagnose:
                    diagnosed += 1
                for number, (cohort, wrong_ranks) in enumerate(wrong):
                    self._note_wrong(
                        trial, index, serial, cohort, wrong_ranks, diagnose=diagnose and number < _MOST_DIAGNOSED
                    )
        shared.checked += sum(rank.buffers.output_bytes for rank in ranks) * trial.calls * case.depth

    def _form_cohorts(self, payload: Payload) -> list[_Cohort]:
        case, cohorts, used = payload.case, [], 0
        for places, chosen in self._sort_places(case, payload.group_size):
            computed = []
            for place in chosen:
                memory, used = self._memories[used], used + 1
                buffers = CallBuffers(memory, 0, payload, place, in_place=case.in_place)
                memory.reserve(buffers.stop)
                computed.append(_SimulatedRank(place, buffers, buffers.open()))
            cohorts.append(_Cohort(spans_of(map(case.world_rank, places)), computed))
        return cohorts

    def _sort_places(self, case: Case, size: int) -> list[tuple[list[int], list[int]]]:
        """Each set of places that the faults treat alike, with those of it to compute."""
        if size <= EVERY_RANK_UP_TO:
            return [([place], [place]) for place in range(size)]
        saboteur = self._saboteur
        reached = [saboteur.victims(fault, case) for fault in saboteur.faults if fault.fits(case) or fault.remembers]
        labels = np.zeros(size, int)
        if case.op in ROOTED_OPS:
            labels[case.root] = 1
        for mark in reached:
            labels = np.unique(2 * labels + mark, return_inverse=True)[1]
        sets = sorted(np.flatnonzero(labels == label).tolist() for label in range(labels.max() + 1))
        return [
            (places, sorted({places[0], places[-1]}) if any(mark[places[0]] for mark in reached) else places[-1:])
            for places in sets
        ]

    def _note_wrong(
        self, trial: Trial, index: int, serial: int, cohort: _Cohort, wrong: list[_SimulatedRank], *, diagnose: bool
    ) -> None:
        """Record a wrong call. Where the computed ranks of a cohort differ, they speak only for themselves."""
        alike = len(wrong) == len(cohort.computed)
        ranks = cohort.ranks if alike else spans_of(trial.case.world_rank(rank.place) for rank in wrong)
        observations = (self._diagnoser.diagnose(wrong[0].buffers.wrong_call()),) if diagnose else ()
        failures = self._results.setdefault(cohort.ranks, BatchResult(1 << 62)).failures
        seen = Failure(trial.case, trial.seed, serial, trial.calls, 1, ranks, observations, struck=1)
        failures[index] = failures[index].then(replace(seen, calls=0)) if index in failures else seen
        for rank in wrong:
            rank.buffers.paint_canaries()

    def _find_stops(self, call: SabotagedCall, cohorts: list[_Cohort], peers: Peers) -> dict[str, Spans]:
        stops: dict[str, Spans] = {}
        for cohort in cohorts:
            try:
                self._saboteur.enter(call, cohort.computed[0].place, cohort.computed[0].request, peers)
            except StopError as stop:
                stops[stop.how] = merge_spans(stops.get(stop.how, ()) + cohort.ranks)
        return stops

    def _stop(self, trial: Trial, index: int, serial: int, stops: dict[str, Spans], shared: BatchResult) -> None:
        """Record an error on every rank, which leaves them in step. Any other stop is a halt."""
        case, raised = trial.case, stops.get(RAISED, ())
        if len(members(raised)) < case.group_size(self.capabilities.size):
            raise HaltError(self._halt(trial, serial, {how: members(ranks) for how, ranks in stops.items()}))
        reading = Explanation("error", 1000, f"the call raised RuntimeError: {ERROR_TEXT}", "RuntimeError")
        observation = Observation(raised[0][0], trial.seed, serial, explanations=(reading,))
        shared.failures[index] = Failure(case, trial.seed, serial, trial.calls, 1, raised, (observation,))
        shared.errors[index], shared.done = raised, index + 1

    def _halt(self, trial: Trial, serial: int, stops: dict[str, tuple[int, ...]]) -> Halt:
        """What the watchdog of a real job would make of it, with no need to wait."""
        calling = RankState(Phase.CALLING, 1, trial, (serial - trial.serial) // trial.case.depth)
        if KILLED in stops:
            return explain_crash(stops[KILLED][0], "was killed by SIGSEGV", calling, ())
        group = _world_ranks(trial.case, self.capabilities.size)
        # A rank that never sends holds up the rest. One that only never receives lets them through.
        states = dict.fromkeys(group, replace(calling, step=2) if list(stops) == [STUCK] else calling)
        states |= dict.fromkeys(stops.get(STUCK, ()), calling)
        states |= dict.fromkeys(stops.get(ABSENT, ()), replace(calling, phase=Phase.WORKING, step=0))
        states |= dict.fromkeys(stops.get(RAISED, ()), replace(calling, error=f"RuntimeError: {ERROR_TEXT}"))
        return explain_stall(group, states, self._timeout)


def _world_ranks(case: Case, world: int) -> Sequence[int]:
    return range(world) if case.group is None else case.group


def _peers(payload: Payload, serial: int, ranks: list[_SimulatedRank]) -> Peers:
    if payload.group_size > EVERY_RANK_UP_TO:
        return DrawnPeers(payload, serial)
    inputs = [None if rank.request.source is None else read_view(rank.request.source) for rank in ranks]
    # Ranks are computed in turn, so one must not see what an earlier one has written over its input.
    return HeldPeers(payload.case, [None if item is None else item.copy() for item in inputs])
