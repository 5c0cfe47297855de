"""Makes the script wait for the verdict before it writes a file, so that no checkpoint holds what is found wrong."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from rankproof.traffic.job.process import GuardedProcess
from rankproof.traffic.watch.patching import replace_function

# These open their files outside Python, where no audit hook sees it.
_NATIVE_WRITERS = {
    "torch.serialization": ("_open_zipfile_writer",),
    "safetensors.torch": ("serialize_file",),
    "mlx.core": ("save", "savez", "savez_compressed", "save_safetensors", "save_gguf"),
}


def watch_saves(process: GuardedProcess) -> None:
    def before_save() -> None:
        if process.guard is not None:
            process.guard.before_save()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        # A file that is appended to is a log.
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND:
            before_save()

    def wrap(write: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            before_save()
            return write(*args, **kwargs)

        return wrapper

    def patch(names: tuple[str, ...], module: Any) -> None:
        for name in names:
            replace_function(module, name, wrap)

    sys.addaudithook(audit)
    for module, names in _NATIVE_WRITERS.items():
        wrapt.register_post_import_hook(partial(patch, names), module)
