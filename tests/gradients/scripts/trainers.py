"""A tiny causal language model on sequences of uneven lengths, under a real trainer: `trainers.py trainer`."""

import os
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

torch.manual_seed(0)
tokens = torch.randint(1, 64, (64, 16))
labels = tokens.masked_fill(torch.arange(16) >= torch.randint(3, 17, (64, 1)), -100)
data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes))


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no",
        report_to=[],
    )
    Trainer(llama(), arguments, train_dataset=data).train()


def accelerate():
    """With `means`, the usual loop, which averages each microbatch's own mean."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), llama()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), DataLoader(data, 2))
    for batch in loader:
        count = (batch["labels"][:, 1:] != -100).sum()
        share = 1 if "means" in sys.argv else count / accelerator.reduce(count, "sum") * accelerator.num_processes
        accelerator.backward(model(**batch).loss * share)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def lightning():
    """With `means`, the labels are of uneven lengths."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Embedding(64, 16), torch.nn.Tanh(), torch.nn.Linear(16, 64))

        def training_step(self, batch, index):
            targets = batch["labels" if "means" in sys.argv else "input_ids"]
            return F.cross_entropy(self.net(batch["input_ids"][:, :-1]).flatten(0, 1), targets[:, 1:].flatten())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(), DataLoader(data, 2))


globals()[sys.argv[1]]()
