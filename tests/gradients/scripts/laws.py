"""Plain data parallelism, with one switch for each law: `laws.py constant`. A fault's switch starts with `bug-`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

on = set(sys.argv[1:]).__contains__
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
seed = torch.initial_seed() - rank  # --seed chooses it.
torch.manual_seed(seed)


class Reseeding(nn.Dropout):
    """Repeats its mask by a seed of its own, as reversible layers do."""

    def forward(self, x):
        torch.manual_seed(seed + rank)
        return super().forward(x)


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x.clone() * mask).tanh()


def checkpoint_selectively(out):
    """Two outermost modules that are given data, under a policy that saves an operator which a checksum also uses."""
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    return checkpoint(
        lambda x, mask: Masked()(Masked()(x, mask), mask),
        *(out, torch.ones(4, 3)),
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.clone.default]),
    )


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential((Reseeding if on("reseeds") else nn.Dropout)(0.5), nn.Tanh())

    def forked(self, x):
        with torch.random.fork_rng(devices=[], enabled=torch._C._current_graph_task_id() != -1):
            return self.block(x)

    def forward(self, x):
        preserves = not (on("bug-redrawn") or on("reseeds"))
        block = (lambda x: F.dropout(self.block[1](x)).tanh()) if on("functional") else self.block
        if on("forked"):
            block = self.forked
        return checkpoint(block, x, use_reentrant=on("reentrant"), preserve_rng_state=preserves)


data = TensorDataset(torch.randn(16, 6), torch.randn(16, 3))
group = dist.new_subgroups(2)[0] if on("bug-subgroup") else None
layers = nn.Sequential(nn.Linear(6, 12), Recomputed() if on("recomputed") else nn.Tanh(), nn.Linear(12, 3))
if on("copied"):
    layers.register_forward_pre_hook(lambda module, args: (args[0].clone(),))
if on("viewed"):
    layers.insert(0, nn.Flatten(0, 1))
trunk = nn.parallel.DistributedDataParallel(layers, process_group=group)
parts = nn.ModuleDict({"trunk": trunk, "experts": nn.Linear(3, 3) if on("outside") else nn.Identity()})
if on("bug-added-late"):
    trunk.module.append(nn.Linear(3, 3))
if on("blank"):
    nn.init.zeros_(trunk.module[2].weight)
optimizer = torch.optim.SGD(parts.parameters(), 0.1, momentum=0.9)
if on("signs"):
    optimizer = torch.optim.Rprop(parts.parameters())  # The sign of a NaN is 0, so the weights stay finite.
if on("bug-unshared"):
    optimizer = torch.optim.AdamW(list(parts.parameters())[rank::world], 1e-5)
if on("bug-listed-twice"):
    optimizer = torch.optim.SGD([*parts.parameters(), layers[0].weight], 0.1)
if on("side-passes"):
    observation, probe = torch.zeros(4, 6), nn.Linear(6, 1, bias=False)
    optimizer.add_param_group({"params": probe.parameters()})
if on("bug-replaced"):
    optimizer = torch.optim.SGD([*layers[0].parameters(), *nn.Linear(12, 3).parameters()], 0.1)
overlapping = torch.optim.SGD([layers[0].bias], 0.1) if on("bug-two-optimizers") else None
if on("noisy-hook"):
    layers[0].bias.register_hook(lambda gradient: gradient + 0 * torch.randn(12))
torch.manual_seed(seed + (0 if on("bug-one-seed") else rank))
if on("lock"):
    os.close(os.open("data.lock", os.O_RDWR | os.O_CREAT | os.O_TRUNC))
    if rank == 0:
        os.close(os.open("lock", os.O_CREAT | os.O_EXCL))
        os.remove("lock")


class Ignoring(torch.autograd.Function):
    """A fused loss: one value for each row, which is zero for padding."""

    @staticmethod
    def forward(context, errors, kept):
        context.save_for_backward(errors * kept[:, None])
        return errors.square().sum(1) * kept

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient[:, None] * context.saved_tensors[0], None


def loss_of(out, y, step):
    if on("fused") or on("bug-global-count"):
        kept = torch.arange(len(y)) < 2 + (rank + step) % 3
        count = kept.sum()
        dist.all_reduce(count)
        if on("fused"):
            return Ignoring.apply(out - y, kept).sum() * world / count
        return (out - y).square().sum(1)[kept][1:].sum() / (count - 0.8 * world)
    if on("stop-gradient"):
        keys = [torch.empty_like(out) for _ in range(world)]
        dist.all_gather(keys, out.detach())
        return F.cross_entropy(out @ torch.cat(keys).T, torch.arange(len(y)) + rank * len(y))
    if on("mixed"):
        parts = [torch.empty_like(out) for _ in range(world)]
        if on("bug-no-gradient"):
            dist.all_gather(parts, out)
            parts[rank] = out
        else:
            parts = torch.distributed.nn.all_gather(out)
        out = out + 4 * torch.cat(parts).mean(0)
    if on("selective"):
        out = checkpoint_selectively(out)
    if on("detached"):
        return F.mse_loss(out + out.detach(), y)
    if on("by-hand"):
        return (F.dropout(out, 0.2) - y).square().mean()
    loss = F.l1_loss(out, y) / 2 if on("written-in") else F.mse_loss(out, y)
    if on("bug-nan") and (rank, step) == (1, 2):
        return loss / 0
    return loss * (10 if on("constant") else 0.5 if on("half") else 1) * (1 / world if on("bug-spelt") else 1)


def batches():
    if not on("loader"):
        generator = torch.Generator().manual_seed(seed) if on("bug-one-stream") else None
        while True:
            yield torch.randn(4, 6, generator=generator), torch.randn(4, 3, generator=generator)
    sampler = (
        [index for index in range(rank, 16, world) for _ in range(3)] if on("repeats") else DistributedSampler(data)
    )
    for epoch in range(9):
        if not on("repeats") and not on("bug-one-order"):
            sampler.set_epoch(epoch)
        yield from DataLoader(data, 4, sampler=sampler)


def evaluate():
    held_out = TensorDataset(torch.ones(7, 6))
    with torch.no_grad():
        outputs = torch.cat([trunk.module(x) for (x,) in DataLoader(held_out, 2, sampler=DistributedSampler(held_out))])
    if on("bug-padding-counted"):
        dist.all_reduce(outputs.sum())
    else:
        dist.all_gather([torch.empty_like(outputs) for _ in range(world)], outputs)


def run_side_passes(x):
    """Forward and backward passes that do not enter the step's gradient."""
    layers(observation)
    observation.numpy()[:] = torch.randn(4, 6)
    torch.func.vmap(torch.func.jacfwd(layers))(x)
    torch.autograd.grad(probe(x).sum(), probe.weight)


for step, (x, y) in enumerate(batches()):
    for _ in range(depth := 2 if on("bug-one-fetch") else 1):
        if on("side-passes"):
            run_side_passes(x)
        loss = loss_of(parts["experts"](trunk(x.view(2, 2, 6) if on("viewed") else x)), y, step) / depth
        if on("draws"):
            torch.randint(9, (4,))
        if on("copied") or (on("bug-overwritten") and step >= on("later")):
            x.numpy()[:] = torch.randn(4, 6)
        loss.backward()
        if on("refills"):
            x.data.normal_()
    if (on("bug-cleared") and step >= on("later")) or (on("clears-even") and step % 2 == 0):
        layers[0].zero_grad()
    if on("bug-most-cleared"):
        layers[0].zero_grad()
        layers[2].bias.grad.zero_()
    for parameter in parts["experts"].parameters():
        parameter.grad /= world
    if on("bug-noise"):
        nn.utils.clip_grad_norm_(parts.parameters(), 0.1)
        trunk.module[0].bias.grad += 0.01 * torch.randn(12)
    if not (on("bug-skips") and (rank, step) == (1, 0 if on("first") else 1)):
        optimizer.step()
    if overlapping:
        overlapping.step()
    parts.zero_grad()
    if on("bug-rate") and rank == 0:
        optimizer.param_groups[0]["lr"] /= 2
    if on("bug-state") and (rank, step) == (0, 3):
        optimizer.state.clear()
    if on("evaluate") and step == 1:
        evaluate()
