"""The back ends by name: rankproof's own, and those that other packages add by an entry point."""

import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from rankproof.backends.jax.traits import JaxTraits
from rankproof.backends.mlx.traits import MLX_TRAITS
from rankproof.backends.mpi.traits import MpiTraits
from rankproof.backends.protocol import Backend
from rankproof.backends.torch.traits import GlooTraits, NcclTraits
from rankproof.backends.traits import Traits
from rankproof.errors import UsageError, choose, first_line
from rankproof.jobs.launchers import Launcher
from rankproof.model.sweep import Library

ENTRY_POINTS = "rankproof.backends"
"""The group in which a package names its subclass of `Traits`."""

CATALOG: dict[str, Traits] = {
    traits.name: traits for traits in (MpiTraits(), GlooTraits(), NcclTraits(), JaxTraits(), *MLX_TRAITS)
}
# Those that `auto` may launch on one machine, best first.
_FOR_ONE_MACHINE = ("mpi", "gloo", "mlx-ring")


def choose_backend(given: str, *others: str) -> str:
    """The name that `given` spells: "auto", a back end's, or one of `others`."""
    try:
        return choose("back end", given, ["auto", *CATALOG, *others])
    except UsageError:
        return choose("back end", given, ["auto", *CATALOG, *_plugins(), *others])


def traits_of(name: str) -> Traits:
    return CATALOG.get(name) or _load_plugin(name)


def is_installed(name: str) -> bool:
    return find_spec(traits_of(name).package) is not None


def require(name: str) -> None:
    """Raise `UsageError`, with the command that installs it, if the back end's package is missing."""
    if not is_installed(name):
        traits = traits_of(name)
        raise UsageError(f"the {name} back end needs {traits.package}, which is not installed: {traits.install}")


def local_backend(name: str) -> str:
    """The back end to launch on this machine: the one named, or for "auto" the best that is installed."""
    if name != "auto":
        require(name)
        return name
    installed = [name for name in _FOR_ONE_MACHINE if is_installed(name)]
    if not installed:
        lines = "".join(f"\n  {name}: {CATALOG[name].install}" for name in _FOR_ONE_MACHINE)
        raise UsageError(f"no back end is installed. Install one of these:{lines}")
    return next((name for name in installed if CATALOG[name].why_not_local() is None), installed[0])


def backend_under(launcher: Launcher, environ: Mapping[str, str] = os.environ) -> str:
    """What "auto" means in a launcher's job. MPI comes last, since other back ends start under its launchers too."""
    return next(name for name, traits in reversed(CATALOG.items()) if traits.is_default_under(launcher, environ))


def load_backend(name: str) -> ModuleType:
    """Import the library, which does not yet wait for any other rank."""
    require(name)
    traits = traits_of(name)
    try:
        module = import_module(traits.module)
    except (ImportError, OSError, RuntimeError, SystemExit) as error:
        raise UsageError(f"the {name} back end does not load ({first_line(error)}). Try: {traits.install}") from error
    if not hasattr(module, "connect"):
        raise UsageError(f"the {name} back end's module, {traits.module}, has no function connect")
    return module


def open_backend(name: str, timeout: float, device: str | None = None, *, arrival: float | None = None) -> Backend:
    """Join the job that the environment describes, by the back end's `connect(name, timeout, device, arrival)`.

    `timeout` bounds the library's own waits, where it has any. A back end that can count the ranks as they come raises
    `JoinError` if some have not after `arrival` seconds.
    """
    backend = load_backend(name).connect(name, timeout, device, arrival)
    if not isinstance(backend, Backend) or not isinstance(next(iter(getattr(backend, "libraries", ())), None), Library):
        raise UsageError(f"the {name} back end's connect must return a Backend whose `libraries` holds a Library")
    return backend


@cache
def _plugins() -> dict[str, str]:
    """The entry points' targets by name. Listing them reads every installed package, so our own names skip it."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}


@cache
def _load_plugin(name: str) -> Traits:
    from pkgutil import resolve_name

    target = _plugins()[choose("back end", name, [*CATALOG, *_plugins()])]
    try:
        kind = resolve_name(target)
        if not (isinstance(kind, type) and issubclass(kind, Traits)):
            raise TypeError("it is no subclass of rankproof.backends.traits.Traits")
        traits = kind()
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(f"the {name} back end does not load from {target} ({reason})") from error
    if unset := [field for field in ("name", "package", "install", "module") if not hasattr(traits, field)]:
        raise UsageError(f"the traits of the {name} back end, {target}, do not set {', '.join(unset)}")
    return traits
