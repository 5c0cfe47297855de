"""After a sweep: who is at fault for each cause, and how each link fares."""

from collections.abc import Callable

from rankproof.collectives.blame.judge import Hosts, undecided
from rankproof.collectives.blame.prober import Links, Prober, add_link
from rankproof.collectives.blame.search import Search
from rankproof.collectives.blame.survey import survey_links
from rankproof.collectives.diagnose.causes import find_causes
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.runner import Runner

_MOST_SECONDS = 8.0
_SHARE_OF_EXPLAIN_TIME = 0.3
_SHARE_FOR_SURVEY = 0.2
_MOST_CAUSES = 3


def locate_faults(runner: Runner, options: Options, ledger: Ledger, publish: Callable[[], None]) -> None:
    """Sets `blame` on the best supported of the ledger's causes, and its `links`."""
    if options.replay or not ledger.calls or ledger.halts or not (ledger.failures or options.duration):
        return
    size, budget = runner.capabilities.size, min(_MOST_SECONDS, options.explain_time * _SHARE_OF_EXPLAIN_TIME)
    prober, hosts = Prober(runner, ledger, options.seed, publish), _hosts(ledger, size)
    links: Links = {}
    if not ledger.failures:
        prober.left = min(budget, max(2, (options.duration or 0) / 10))
        links = _survey(prober, hosts, options, ledger, publish)
    # A call that raises or hangs cannot be made again without putting the ranks out of step.
    causes = [cause for cause in ledger.causes or () if cause.kind != "error"][:_MOST_CAUSES]
    ledger.activity = "looking for the rank or link at fault"
    prober.left = 0
    for cause in causes:
        if size == 2:
            cause.blame = undecided("telling a rank from a link from the library takes at least 3 ranks")
            continue
        prober.left += budget * (1 - _SHARE_FOR_SURVEY) / len(causes)
        search = Search(prober, hosts, cause, ledger)
        cause.blame = search.run()
        prober.release_groups()
        for link in search.links.values():
            if link.wrong_calls or size <= 16:
                add_link(links, link)
    if causes and options.backend != "sim" and not any(link.bytes_per_second for link in links.values()):
        prober.left = budget * _SHARE_FOR_SURVEY
        for link in _survey(prober, hosts, options, ledger, publish).values():
            add_link(links, link)
    ledger.links = [links[edge] for edge in sorted(links)]


def _survey(prober: Prober, hosts: Hosts, options: Options, ledger: Ledger, publish: Callable[[], None]) -> Links:
    """Wrong bytes in the survey of a soak that had passed make it fail."""
    ledger.activity = "timing the links"
    publish()
    passed = not ledger.failures
    largest = max(size for account in ledger.ops.values() for size in (0, *account.sizes))
    links, failures = survey_links(prober, hosts, largest, timed=options.backend != "sim", explain=passed)
    if passed and failures:
        for failure in failures:
            ledger.add_failure(failure, was_passed=False)
        ledger.causes = find_causes(ledger.failures.values())
    return links


def _hosts(ledger: Ledger, size: int) -> Hosts:
    held = ledger.roster.holders("host") if ledger.roster else {}
    names = {rank: host for host, ranks in held.items() for rank in ranks}
    return Hosts([names.get(rank, "") for rank in range(size)])
