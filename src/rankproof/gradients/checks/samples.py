"""The samples check: ranks that average see different data, an epoch uses each index once, and loaders end together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice, pairwise

import numpy as np

from rankproof.gradients.checks.evidence import Evidence
from rankproof.gradients.checks.likeness import cluster, share_a_batch
from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.weighing import MeasuredShares
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.records import Backward, Epoch
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, GradKind
from rankproof.text import some
from rankproof.units import name_ranks, plural

_LEAST_SHUFFLED = 8


def check_samples(evidence: Evidence) -> CheckOutcome:
    run, strict = evidence.run, evidence.options.strict
    passes = min(len(trace.training_passes) for trace in run.traces)
    weighings = evidence.weighings if evidence.outcomes["weights"].applied else []
    if all(trace.epochs for trace in run.traces):
        outcome = _check_epochs(run, weighings, strict)
    else:
        outcome = not_applied("samples", "not every rank trains from a DataLoader")
    if not outcome.applied and passes and len(run.traces) > 1:
        outcome = replace(outcome, applied=True, detail="the inputs of each rank's microbatches")
    searches = [_same_order(run), _padded_evaluations(run), _repeated_microbatches(weighings)]
    if not any(finding.kind == "duplicate-samples" for finding in outcome.findings):
        certain = tuple(_same_batches(run, _same_batch))
        outcome = replace(outcome, findings=(*certain, *outcome.findings))
        if not certain:
            searches.append(_same_batches(run, _same_inputs))
    doubts = tuple(doubt for search in searches for doubt in islice(search, 1))
    if strict:
        return replace(outcome, findings=(*outcome.findings, *doubts))
    return replace(outcome, warnings=(*outcome.warnings, *doubts))


def _same_batches(run: TrainingRun, are_alike: Callable[[Backward, Backward], bool]) -> Iterator[GradFinding]:
    """The first ranks with the same data in every pass, unless they share it because each does a part of the work."""
    passes = [[done for done in trace.training_passes.values() if done.loss is not None] for trace in run.traces]

    def are_duplicates(a: int, b: int) -> bool:
        pairs = list(zip(passes[a], passes[b], strict=False))
        # Inputs that never change may be a prompt or a grid, with the data coming from elsewhere.
        is_data = len({done.inputs for done in passes[a]}) > 1
        is_alike = all(are_alike(x, y) if is_data else share_a_batch([x], [y]) for x, y in pairs)
        return bool(pairs) and is_alike and not run.topology.split_work(a, b)

    if ranks := next((group for group in cluster(range(len(passes)), are_duplicates) if len(group) > 1), None):
        sites = distinct(backward.forward_site or backward.site for backward in passes[ranks[0]])
        yield GradFinding(
            kind="duplicate-samples",
            check="samples",
            title="samples",
            summary=f"{name_ranks(ranks)} train on the same batches, so each sample counts {len(ranks)} times",
            details=(
                f"forward at {some(sites)}",
                "repair: give each rank its own share of the data, or add the rank to the seed that draws it",
            ),
            ranks=tuple(ranks),
            sites=sites,
        )


def _labels(backward: Backward) -> list[int]:
    return [term.target for term in backward.terms if term.target is not None]


def _same_inputs(a: Backward, b: Backward) -> bool:
    """Whether two passes gave the model the same tensors, and are not seen to have other labels."""
    return bool(a.inputs) and a.inputs == b.inputs and _labels(a) == _labels(b)


def _same_batch(a: Backward, b: Backward) -> bool:
    """Whether two passes have the same inputs, and the same loss or, since dropout may differ, the same labels."""
    return share_a_batch([a], [b]) or (_same_inputs(a, b) and bool(_labels(a)))


def _repeated_microbatches(weighings: Sequence[MeasuredShares]) -> Iterator[GradFinding]:
    """One batch that is accumulated twice in a step. A script that always trains on the same one means to."""
    steps = [[counted.microbatch for counted in weighing.reading.counted] for weighing in weighings]
    if len({batches[0].backward.inputs for batches in steps if batches}) < 2:
        return
    for first, second in (pair for batches in steps for pair in pairwise(batches)):
        is_one_line = first.backward.site == second.backward.site and second.backward.forward_site
        if first.ranks == second.ranks and is_one_line and _same_batch(first.backward, second.backward):
            yield GradFinding(
                kind="duplicate-samples",
                check="samples",
                title="samples",
                summary=f"microbatches {first.number + 1} and {second.number + 1} on {name_ranks(first.ranks)} "
                "are the same batch, which counts twice",
                details=(f"forward at {second.backward.forward_site}", "repair: fetch a new batch for each microbatch"),
                ranks=first.ranks,
                sites=(second.backward.forward_site,),
            )


def _same_order(run: TrainingRun) -> Iterator[GradFinding]:
    for earlier, later in combinations(run.traces[0].epochs, 2):
        # A few samples may fall into one order twice by chance.
        is_shuffled = earlier.shuffles and sum(earlier.sizes) >= _LEAST_SHUFFLED
        if is_shuffled and (earlier.loader, earlier.indices) == (later.loader, later.indices):
            summary = "the sampler shuffles, but every epoch has the same order and the same batches"
            repair = "call `sampler.set_epoch(epoch)` before each epoch"
            yield _finding("same-order", summary, {0: later}, repair, at_end=False)


def _padded_evaluations(run: TrainingRun) -> Iterator[GradFinding]:
    """Evaluations that count their padding: it is counted if the ranks add up their figures, and not if they gather."""
    for passes in zip(*(trace.evaluations for trace in run.traces), strict=False):
        first = passes[0]
        if not all(epoch.whole and _same_data(first, epoch) for epoch in passes):
            continue
        shares = [np.frombuffer(indices, np.int64) for indices in {epoch.indices for epoch in passes}]
        total, unique = sum(map(len, shares)), len(np.unique(np.concatenate(shares)))
        later = (call for call in run.traces[0].calls[first.calls :] if not call.via and call.op != "barrier")
        combining = next(later, None)
        is_summed = combining is not None and combining.op in ("all_reduce", "reduce") and not combining.slots
        if is_summed and 0 < total - unique < len(shares):
            summary = f"the evaluation counts {total:,} of {unique:,} samples, since its sampler pads them"
            repair = "evaluate on uneven shares, such as `range(rank, len(data), world)`, and divide by the true count"
            yield _finding("evaluation-padding", summary, dict(enumerate(passes)), repair, at_end=False)


def _check_epochs(run: TrainingRun, weighings: Sequence[MeasuredShares], strict: bool) -> CheckOutcome:
    findings: dict[str, GradFinding] = {}
    warnings: dict[str, GradFinding] = {}
    notes: dict[str, str] = {}
    samples = 0
    for each in zip(*(trace.epochs for trace in run.traces), strict=False):
        epochs = dict(enumerate(each))
        if all(epoch.whole for epoch in each):
            epochs = _one_rank_a_batch(run, epochs)
            samples = samples or sum(sum(epoch.sizes) for epoch in epochs.values())
            for finding, certain in _repeats(epochs, notes):
                (findings if certain or strict else warnings).setdefault(finding.kind, finding)
        for finding in _uneven_end(run, epochs, weighings):
            (findings if strict else warnings).setdefault(finding.kind, finding)
    if not any(_reached(dict(enumerate(each))) for each in zip(*(t.epochs for t in run.traces), strict=False)):
        first = run.traces[0].epochs[0]
        of = "" if first.batches is None else f" of {first.batches:,}"
        seen = "what it holds was foreseen from the samplers" if samples else "it cannot be foreseen"
        notes["end"] = f"the end of the epoch was not reached (batch {first.used:,}{of} on rank 0); {seen}"
    outcome = CheckOutcome(
        "samples",
        f"the {plural(samples, 'sample')} of an epoch",
        findings=tuple(findings.values()),
        warnings=tuple(warnings.values()),
        notes=tuple(notes.values()),
    )
    if samples or findings:
        return outcome
    return replace(
        outcome, applied=False, detail="the loader has no finite list of indices, as an IterableDataset has none"
    )


def _reached(epochs: dict[int, Epoch]) -> bool:
    return all(epoch.batches is not None and epoch.used >= epoch.batches for epoch in epochs.values())


def _same_data(a: Epoch, b: Epoch) -> bool:
    sharded = "DistributedSampler" in a.sampler and a.indices != b.indices
    return a.dataset == b.dataset and (sharded or (a.content is not None and a.content == b.content))


def _one_rank_a_batch(run: TrainingRun, epochs: dict[int, Epoch]) -> dict[int, Epoch]:
    """Ranks read the same batches on purpose if they split the model, or if each takes its own part of a batch."""

    def are_partners(a: int, b: int) -> bool:
        if epochs[a].indices != epochs[b].indices or not _same_data(epochs[a], epochs[b]):
            return False
        passes = zip(run.traces[a].backwards.values(), run.traces[b].backwards.values(), strict=False)
        if any(x.inputs != y.inputs or not x.forward_site for x, y in passes):
            return True
        return run.topology.exchanges.links(a, b) and not any(b in ddp.members for ddp in run.traces[a].wrapped)

    return {ranks[0]: epochs[ranks[0]] for ranks in cluster(epochs, are_partners)}


def _finding(kind: GradKind, summary: str, epochs: dict[int, Epoch], repair: str, at_end: bool = True) -> GradFinding:
    sites = distinct(epoch.site for epoch in epochs.values())
    when = (
        ""
        if _reached(epochs) or not at_end
        else "; foreseen from the samplers, as the end of the epoch was not reached"
    )
    return GradFinding(
        kind=kind,
        check="samples",
        title="samples",
        summary=summary,
        details=(f"loader read at {some(sites)}{when}", f"repair: {repair}"),
        ranks=tuple(epochs),
        sites=sites,
    )


def _repeats(everyone: dict[int, Epoch], notes: dict[str, str]) -> Iterator[tuple[GradFinding, bool]]:
    for ranks in cluster(everyone, lambda a, b: _same_data(everyone[a], everyone[b])):
        epochs = {rank: everyone[rank] for rank in ranks}
        first = epochs[ranks[0]]
        lists = [np.frombuffer(epoch.indices, np.int64) for epoch in epochs.values()]
        indices, counts = np.unique(np.concatenate(lists), return_counts=True)
        extra, unused = int(counts.sum()) - len(indices), first.dataset - len(indices)
        repeated = (
            some([str(index) for index in indices[counts > 1][:64]], 6)
            if extra <= 64
            else f"{indices[counts > 1][0]} and more"
        )
        copied = next(
            (g for g in cluster(ranks, lambda a, b: everyone[a].indices == everyone[b].indices) if len(g) > 1), None
        )
        padding = len(ranks) * (max(first.sizes, default=1) if "BatchSamplerShard" in first.sampler else 1)
        if not extra:
            if unused > 0 and len(ranks) == len(everyone):
                notes.setdefault(
                    "unused", f"{unused:,} of the dataset's {first.dataset:,} samples are in no batch of the epoch"
                )
        elif copied and first.dataset > 1:
            summary = f"{name_ranks(copied)} read the same samples, so each counts {len(copied)} times"
            repair = "give each rank its own share, with a DistributedSampler"
            yield _finding("duplicate-samples", summary, epochs, repair, at_end=False), True
        elif "replacement" in first.sampler:
            notes.setdefault("replacement", "the sampler draws with replacement, so samples repeat on purpose")
        elif extra < padding:
            summary = (
                f"the sampler pads {plural(len(indices), 'sample')} to {counts.sum():,} for {len(ranks)} ranks, "
                f"so {'sample' if extra == 1 else 'samples'} {repeated} count{'s' * (extra == 1)} twice in an epoch"
            )
            repair = "use `drop_last=True` on the sampler, or uneven shares with the loss divided by the global count"
            yield _finding("sampler-padding", summary, epochs, repair), False
        elif any(len(np.unique(own)) < len(own) for own in lists):
            notes.setdefault("repeats", "a rank's own sampler repeats samples, which is taken to be on purpose")
        else:
            summary = f"an epoch repeats {plural(extra, 'sample')} (index {repeated}) and leaves out {max(unused, 0):,}"
            repair = "split one shuffled order between the ranks: seed every rank's sampler and random_split alike"
            certain = "DistributedSampler" in first.sampler.split()
            yield _finding("overlapping-samples", summary, epochs, repair, at_end=False), certain


def _uneven_end(
    run: TrainingRun, epochs: dict[int, Epoch], weighings: Sequence[MeasuredShares]
) -> Iterator[GradFinding]:
    """What will go wrong at an end that was not reached. One that was reached has been judged by its gradients."""
    lengths = {rank: epoch.batches for rank, epoch in epochs.items() if epoch.batches is not None}
    if _reached(epochs) or len(lengths) < max(2, len(epochs)):
        return
    joins = {update.join for trace in run.traces for update in trace.updates}
    short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    means = any(each.term.form == "mean" for weighing in weighings for each in weighing.reading.counted)
    if lengths[short] != lengths[long] and "active" not in joins:
        then = "the finished rank will still count in the divisor" if "initial" in joins else "the others may then hang"
        summary = f"rank {short} has {lengths[short]:,} batches and rank {long} has {lengths[long]:,}: {then}"
        repair = "use `model.join(divide_by_initial_world_size=False)`, or give the ranks equal shares"
        yield _finding("uneven-end", summary, epochs, repair)
    elif means and all(epoch.sizes for epoch in epochs.values()):
        sizes = {rank: epoch.sizes[lengths[short] - 1] for rank, epoch in epochs.items()}
        if len(set(sizes.values())) > 1 and len({epoch.sizes[0] for epoch in epochs.values()}) == 1:
            said = some([f"{size} on rank {rank}" for rank, size in sizes.items()])
            summary = f"the last batches differ in size ({said}), so a mean on each rank will weigh them unevenly"
            yield _finding(
                "uneven-end", summary, epochs, "sum the loss and divide by the global count, or drop the last batch"
            )
