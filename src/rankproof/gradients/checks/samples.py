"""The samples check: in an epoch each dataset index is used once, and the ranks' loaders end together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rankproof.gradients.checks.steps import TrainingRun, cluster
from rankproof.gradients.checks.weights import MeasuredShares
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.records import Epoch
from rankproof.gradients.results import CheckOutcome, not_applied
from rankproof.model.grad import GradFinding, GradKind
from rankproof.text import some
from rankproof.units import name_ranks, plural


def check_samples(run: TrainingRun, weighings: Sequence[MeasuredShares], strict: bool) -> CheckOutcome:
    if not all(trace.epochs for trace in run.traces):
        return not_applied("samples", "not every rank trains from a DataLoader")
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
        f"the {plural(samples, 'index').replace('indexs', 'indices')} of an epoch",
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
    splits_model = (
        run.exchanges
        or any(call.via == "DTensor" and call.phase == "forward" for call in run.traces[0].calls)
        or any(held.any.managed == "dtensor" or not held.everywhere for step in run.steps for held in step.parameters)
    )

    def are_partners(a: int, b: int) -> bool:
        if epochs[a].indices != epochs[b].indices or not _same_data(epochs[a], epochs[b]):
            return False
        passes = zip(run.traces[a].backwards.values(), run.traces[b].backwards.values(), strict=False)
        if any(x.inputs != y.inputs or not x.forward_site for x, y in passes):
            return True
        return splits_model and not any(b in each.members for each in run.traces[a].wrapped)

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
        else:
            summary = f"an epoch repeats {plural(extra, 'sample')} (index {repeated}) and leaves out {max(unused, 0):,}"
            repair = "split one shuffled order between the ranks: the same seed and epoch in every rank's sampler"
            certain = "DistributedSampler" in first.sampler.split() and all(len(np.unique(x)) == len(x) for x in lists)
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
