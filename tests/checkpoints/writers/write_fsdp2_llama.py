"""Trains a tiny Llama with FSDP2, and saves it as PyTorch's tutorial does. Needs torch and transformers.

    torchrun --nproc-per-node 4 write_fsdp2_llama.py FOLDER [tied]

FOLDER gets `step-1` and `step-2`; `base`, with the config and a tokenizer; and `logits.pt`, from the sharded model.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

out = Path(sys.argv[1])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2}
config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings="tied" in sys.argv[2:])
model = LlamaForCausalLM(config)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
tokens = torch.randint(config.vocab_size, (2, 16))
for step in (1, 2):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=out / f"step-{step}")
with torch.no_grad():
    logits = model.eval()(tokens).logits
if dist.get_rank() == 0:
    torch.save({"tokens": tokens, "logits": logits}, out / "logits.pt")
    config.save_pretrained(out / "base")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(out / "base")
dist.destroy_process_group()
