"""A script's models: what their tensors are called, and which of them DDP keeps equal."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def outermost(modules: Sequence[Any]) -> list[Any]:
    """The modules that are no part of another."""
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def ddp_replicas(wrapper: Any) -> list[Any]:
    """The parameters that a DistributedDataParallel wrapper took on: not those it ignores, or that came later."""
    return list(wrapper._module_parameters)


def parameters_of(optimizer: Any) -> list[Any]:
    """In the order of its groups. One that is listed twice comes twice."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def named_tensors(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A module's parameters and buffers by path, leaving out the names that wrappers add."""
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + name, tensor
    for name, child in module.named_children():
        wraps = name in _WRAPPERS or isinstance(module, DistributedDataParallel)
        yield from named_tensors(child, prefix if wraps else f"{prefix}{name}.")
