"""After a sweep: who is at fault for each cause, and how each link fares."""

from collections import Counter

from rankproof.collectives.blame.lateness import LateRankSearch
from rankproof.collectives.blame.links import Links, add_link
from rankproof.collectives.blame.rounds import MOST_RANKS_IN_FULL
from rankproof.collectives.blame.search import CulpritSearch
from rankproof.collectives.blame.slowness import blame_slow_links
from rankproof.collectives.blame.survey import LinkSurvey
from rankproof.collectives.diagnose.causes import Cause
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.profiles import largest_size
from rankproof.collectives.probe import Prober
from rankproof.model.cases import OPS, Case
from rankproof.model.culprit import undecided
from rankproof.model.sweep import Blame
from rankproof.units import KIB, MIB

_MOST_SECONDS = 8.0
_SHARE_OF_EXPLAIN_TIME = 0.3
_SHARE_FOR_SURVEY = 0.2
# Only a delayed call makes that search long. The survey has whatever it leaves.
_SHARE_FOR_LATENESS = 0.5
_MOST_CAUSES = 3
_SMALLEST_MESSAGE = 4 * KIB
# Large enough to fill a link between CPUs.
_LARGEST_MESSAGE = 4 * MIB
# Large enough to fill a link between GPUs.
_LARGEST_ON_A_GPU = 32 * MIB


def find_slow(prober: Prober, options: Options, ledger: Ledger, small_case: Case | None) -> None:
    """Answer perf's question of who is slow: a rank that comes late to `small_case`, or a link."""
    hosts, explained = ledger.hosts(prober.ranks), ledger.explain_seconds
    late: list[Blame] = []
    failures: list[Failure] = []
    prober.seconds_left = options.explain_time * _SHARE_FOR_LATENESS
    if small_case is not None:
        ledger.activity = "looking for a rank that arrives late"
        search = LateRankSearch(prober, hosts, small_case)
        search.run()
        late, failures, ledger.lateness_gap = search.blames, search.failures, search.gap
    prober.seconds_left = max(0, prober.seconds_left) + options.explain_time * (1 - _SHARE_FOR_LATENESS)
    survey = _survey(prober, options, ledger, _filling_message(options), explain=None)
    ledger.slow = blame_slow_links(survey, hosts, late)
    _add_failures(ledger, [*failures, *survey.failures], explained)


def survey_after_soak(prober: Prober, options: Options, ledger: Ledger) -> None:
    """Time each link after a soak that passed. It runs past --duration, so it is brief, and within the soak's sizes."""
    prober.seconds_left, explained = _budget(options), ledger.explain_seconds
    # The plan's sizes, which are known to fit. A short soak may have reached only those too small to show a slow link.
    planned = max(largest_size(options, op, prober.ranks) for op in options.ops or OPS)
    survey = _survey(prober, options, ledger, min(planned, _filling_message(options)), explain=None)
    ledger.slow = blame_slow_links(survey, ledger.hosts(prober.ranks))
    _add_failures(ledger, survey.failures, explained)


def _add_failures(ledger: Ledger, failures: list[Failure], explain_seconds: float) -> None:
    """Fail the run for what went wrong while timing, and give back the time that explaining it needs."""
    ledger.explain_seconds = explain_seconds
    for failure in failures:
        ledger.add_failure(failure, was_passed=False)


def locate_faults(prober: Prober, options: Options, ledger: Ledger, causes: list[Cause]) -> None:
    """Set `blame` on the best supported causes, and add the evidence to the ledger's links."""
    budget, hosts = _budget(options), ledger.hosts(prober.ranks)
    links: Links = {(link.sender, link.receiver): link for link in ledger.links}
    # A call that raises cannot be made among fewer ranks without putting them out of step.
    causes = [cause for cause in causes if cause.kind != "error"][:_MOST_CAUSES]
    ledger.activity = "looking for the rank or link at fault"
    prober.seconds_left = 0
    for cause in causes:
        if prober.ranks == 2:
            cause.blame = undecided("telling a rank from a link from the library takes at least 3 ranks")
            continue
        prober.seconds_left += budget * (1 - _SHARE_FOR_SURVEY) / len(causes)
        search = CulpritSearch(prober, hosts, cause, ledger)
        cause.blame = search.run()
        prober.runner.release_groups()
        for link in search.links.values():
            if link.wrong_calls or prober.ranks <= MOST_RANKS_IN_FULL:
                add_link(links, link)
    ledger.links = [links[edge] for edge in sorted(links)]
    if causes and not options.simulated and ledger.links_timed is None:
        prober.seconds_left = budget * _SHARE_FOR_SURVEY
        # No larger than the run's own calls: the library has a fault, and a larger one might hang.
        survey = _survey(prober, options, ledger, min(_largest_call(ledger), _LARGEST_MESSAGE), explain=False)
        ledger.slow = blame_slow_links(survey, hosts)


def _budget(options: Options) -> float:
    return min(_MOST_SECONDS, options.explain_time * _SHARE_OF_EXPLAIN_TIME)


def _filling_message(options: Options) -> int:
    return _LARGEST_ON_A_GPU if options.is_on_gpu else _LARGEST_MESSAGE


def _largest_call(ledger: Ledger) -> int:
    return max((size for account in ledger.ops.values() for size in account.sizes), default=0)


def _survey(prober: Prober, options: Options, ledger: Ledger, largest: int, *, explain: bool | None) -> LinkSurvey:
    """Run a survey with messages up to this size, and add its links to the ledger's."""
    ledger.activity = "timing the links"
    prober.publish()
    survey = LinkSurvey(prober, ledger.hosts(prober.ranks), explain, on_gpu=options.is_on_gpu)
    if options.simulated:
        survey.check_links(_SMALLEST_MESSAGE)
    else:
        survey.time_links(max(_SMALLEST_MESSAGE, largest))
        ledger.untimed_links, ledger.visible_share = survey.untimed, survey.visible_share
    ledger.links_timed, ledger.unsettled_links = len(survey.seconds), Counter(survey.unsettled.values())
    links: Links = {(link.sender, link.receiver): link for link in ledger.links}
    for link in survey.links():
        if link.wrong_calls or link.slow or prober.ranks <= MOST_RANKS_IN_FULL:
            add_link(links, link)
    ledger.links = [links[edge] for edge in sorted(links)]
    return survey
