"""The files of weights in an exported folder, and their index, as transformers, diffusers and PEFT name them."""

import json
from collections.abc import Mapping
from math import prod

from rankproof.checkpoints.description import Tensor
from rankproof.checkpoints.dtypes import BY_NAME, DType
from rankproof.checkpoints.stream.output import OutputTensor
from rankproof.errors import choose
from rankproof.text import natural_order

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_CAST = ("float16", "bfloat16", "float32", "float64")
"""The dtypes that `--dtype` changes. Narrower floats are quantized values, which mean nothing without their scales."""

Layout = dict[str, list[OutputTensor]]
"""Each file's tensors."""


def choose_dtype(given: str) -> DType:
    name = choose("dtype", given, [*_SHORT_NAMES.values(), *_SHORT_NAMES])
    return BY_NAME[_SHORT_NAMES.get(name, name)]


def lay_out(tensors: Mapping[str, Tensor], dtype: DType | None, stem: str, max_shard_size: float) -> Layout:
    """Fill one file after the other. A tensor is never split, so one that is too large gets a file of its own."""
    shards: list[list[OutputTensor]] = [[]]
    size = 0
    for name in sorted(tensors, key=natural_order):
        tensor = tensors[name]
        is_cast = dtype is not None and tensor.dtype.name in _CAST
        output = OutputTensor(tensor, name, dtype if dtype and is_cast else OutputTensor.of(tensor).dtype)
        if size and size + output.size > max_shard_size:
            shards.append([])
            size = 0
        shards[-1].append(output)
        size += output.size
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def encode_index(layout: Layout) -> bytes:
    outputs = [output for shard in layout.values() for output in shard]
    totals = {
        "total_parameters": sum(prod(output.tensor.shape) for output in outputs),
        "total_size": sum(output.size for output in outputs),
    }
    homes = {output.name: file for file, shard in layout.items() for output in shard}
    return json.dumps({"metadata": totals, "weight_map": homes}, indent=2).encode() + b"\n"
