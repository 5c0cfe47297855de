"""The finding for a backward pass that may not have seen what its forward pass saw."""

from rankproof.gradients.checks.steps import TrainingRun
from rankproof.gradients.checks.words import distinct
from rankproof.model.grad import GradFinding
from rankproof.text import some
from rankproof.units import name_ranks

_CAUSES = {
    "redrawn": (
        "the backward pass recomputes {subject} with other random numbers than the forward pass drew",
        "restore the generator before recomputing, as `checkpoint` does unless `preserve_rng_state` is off",
    ),
    "overwritten": (
        "{subject} is overwritten between the forward and the backward pass, unseen by autograd",
        "load the next batch into another buffer; a write through `.data` or numpy raises no error",
    ),
}


def explain_hazard(run: TrainingRun, is_confirmed: bool) -> GradFinding | None:
    """Describes the run's first hazard, if it has one. `is_confirmed` says that the gradient was measured as wrong."""
    if not run.hazards:
        return None
    _, backward, hazard = run.hazards[0]
    cause, repair = _CAUSES[hazard.kind]
    sites = distinct((backward.forward_site, backward.site))
    ranks = tuple(dict.fromkeys(rank for rank, _, _ in run.hazards))
    return GradFinding(
        kind="passes-differ",
        check="derivative",
        title=f"derivative  backward pass {backward.index}",
        summary=f"on {name_ranks(ranks)} the gradient {'is not' if is_confirmed else 'may not be'} the derivative of "
        f"the loss: {cause.format(subject=hazard.subject)}",
        details=(
            f"forward and backward at {some(sites)}",
            f"repair: {repair}",
        ),
        ranks=ranks,
        sites=sites,
    )
