"""Patches the two places where Hugging Face's trainers do not fall back to the CPU by themselves."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from rankproof.gradients.watch.stand_in.patching import edit_arguments, replace
from rankproof.gradients.watch.stand_in.usage import Usage
from rankproof.interception.script import delegate


def patch_trainers(usage: Usage) -> None:
    def join_ranks(arguments: dict[str, Any]) -> None:
        # Without a GPU, and unless it is told to use the CPU, Accelerate lets each rank train alone.
        if usage.covers_accelerator():
            arguments["cpu"] = True
            if arguments.get("backend") == "nccl":
                usage.engage()
                arguments["backend"] = "gloo"

    def is_supported(original: Any) -> bool:
        # TrainingArguments asks only if the precision is wanted, and refuses to go on without it.
        if not delegate(original):
            usage.engage()
        return True

    patches = {
        "accelerate.state": lambda module: edit_arguments(module.PartialState, "_prepare_backend", join_ranks),
        "transformers.training_args": lambda module: replace(module, "is_torch_bf16_gpu_available", is_supported),
    }
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    """An import finder that patches some modules as soon as they have run, since importing them here takes seconds."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_patch(module: Any) -> None:
            delegate(run, module)
            self._patches[name](module)

        spec.loader.exec_module = run_and_patch  # type: ignore[method-assign]
        return spec
