"""Trains a tiny Llama with a Trainer, which saves every fourth of 16 steps. Needs transformers and accelerate."""

import argparse
import os
import signal
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--resume-from")
parser.add_argument("--die-at", help="the end of a file's path: be killed when about to write it")
arguments = parser.parse_args()


def die_at(path):
    if arguments.die_at and str(path).endswith(arguments.die_at):
        os.kill(os.getpid(), signal.SIGKILL)


save = torch.save  # It opens its file in C++, which no audit hook sees.
torch.save = lambda state, path, **options: die_at(path) or save(state, path, **options)
sys.addaudithook(lambda event, details: event == "open" and die_at(details[0]))

torch.manual_seed(0)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (40, 8))]
settings = TrainingArguments(arguments.folder, max_steps=16, save_steps=4, report_to=[], use_cpu=True)
Trainer(LlamaForCausalLM(config), settings, train_dataset=data).train(arguments.resume_from)
