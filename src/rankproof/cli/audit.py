"""`rankproof audit`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.output import JsonOption, Output

CheckpointArgument = Annotated[Path, typer.Argument(metavar="PATH", help="The checkpoint's folder.")]


def audit(path: CheckpointArgument, json: JsonOption = None) -> None:
    """Check that a checkpoint's shards make up each tensor, whole and once.

    Reads PyTorch DCP, Megatron torch_dist, DCP safetensors, Hugging Face, DeepSpeed ZeRO and Orbax.
    """
    from rankproof.checkpoints import api

    with Output(json) as output:
        output.deliver(api.audit(path, progress=output))
