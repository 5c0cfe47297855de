"""Writes one tiny model as a GGUF file and as three splits: `python write_gguf.py FOLDER`. Needs the gguf package."""

import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

root = Path(sys.argv[1])
random = np.random.default_rng(0)
plain = {"token_embd.weight": random.standard_normal((3, 32), np.float32)}
plain |= {f"blk.{layer}.attn_norm.weight": random.standard_normal(5).astype(np.float16) for layer in range(2)}
kind = gguf.GGMLQuantizationType.Q8_0
quantized = {f"blk.{layer}.attn_q.weight": random.standard_normal((3, 32), np.float32) for layer in range(2)}

for name, most_tensors in (("gguf_one", 0), ("gguf_split", 2)):
    (root / name).mkdir(parents=True)
    writer = gguf.GGUFWriter(root / name / "tiny.gguf", "llama", split_max_tensors=most_tensors)
    writer.add_block_count(2)
    writer.add_token_list(["a", "bb", "é"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    for tensor, values in plain.items():
        writer.add_tensor(tensor, values)
    for tensor, values in quantized.items():
        writer.add_tensor(tensor, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
save_file(plain, root / "plain.safetensors")
