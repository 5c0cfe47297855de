"""What is changed in torch for a further run of the script, so that it can be compared with the first."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankproof.gradients.reruns import Rerun
from rankproof.interception.script import delegate


def prepare_rerun(plan: Rerun, label: str, give_up: Callable[[str], None]) -> None:
    """`label` is this run's own, and the same on its ranks."""
    _run_eagerly()
    _use_fresh_keys(label)
    if plan.alone:
        _refuse_more_ranks(give_up)
    if plan.purpose == "derivative":
        _disable_autocast()


def _run_eagerly() -> None:
    """Compiling again would cost more than the run, and hide the loss's terms."""
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        torch._dynamo.config.disable = True


def _use_fresh_keys(label: str) -> None:
    """A launcher's store, or a file, still has the addresses of the last run's ranks."""
    meet = dist.distributed_c10d.rendezvous

    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[Any]:
        store, rank, ranks = delegate(next, delegate(meet, *args, **kwargs))
        yield dist.PrefixStore(label, store), rank, ranks

    dist.distributed_c10d.rendezvous = rendezvous


def _refuse_more_ranks(give_up: Callable[[str], None]) -> None:
    start = dist.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("world_size", -1) > 1:
            give_up(f"the script asks for {kwargs['world_size']} ranks whatever WORLD_SIZE says")
        return delegate(start, *args, **kwargs)

    dist.init_process_group = init_process_group


def _disable_autocast() -> None:
    """A small change in the loss would be lost in 16 bits."""
    enter = torch.autocast.__enter__

    def enter_disabled(context: Any) -> Any:
        context._enabled = False
        return delegate(enter, context)

    torch.autocast.__enter__ = enter_disabled
