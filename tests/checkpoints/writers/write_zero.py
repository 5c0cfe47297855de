"""Writes the ZeRO samples: `DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 write_zero.py FOLDER`. Needs deepspeed."""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import save_file

out = Path(sys.argv[1])
deepspeed.init_distributed("gloo")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = torch.nn.Embedding(11, 7)
        self.frozen = torch.nn.Linear(7, 7).requires_grad_(False)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("table", torch.randn(3, 4).bfloat16().T)
        self.head = torch.nn.Linear(7, 11)
        self.head.weight = self.emb.weight
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        self.seen += tokens.sum()
        return (self.head(self.frozen(self.emb(tokens))) * self.gain).float().square().mean()


for stage, half in ((1, False), (2, True), (3, True)):
    torch.manual_seed(0)
    model = Model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": half},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 4096, "sub_group_size": 40},
    }
    optimizer = torch.optim.AdamW([{"params": trained[:-1]}, {"params": trained[-1:]}], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    folder = out / f"ds_zero{stage}_tied"
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        engine.backward(engine(torch.randint(11, (4,))))
        engine.step()
        engine.save_checkpoint(folder)
    if dist.get_rank() == 0:
        truth = get_fp32_state_dict_from_zero_checkpoint(folder)
        save_file({name: value.contiguous().clone() for name, value in truth.items()}, f"{folder}.truth.safetensors")
        for script in list(folder.glob("*.py")):  # DeepSpeed copies its converters into every checkpoint.
            script.unlink()
    dist.barrier()
