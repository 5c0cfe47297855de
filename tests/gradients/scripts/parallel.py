"""Correct scripts that split the model or have more than one loss: `parallel.py tensor`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(torch.initial_seed() - rank)
data = TensorDataset(torch.randn(240, 8), torch.randint(4, (240,)))
divisor = world if "bug-twice" in sys.argv else 1


def mlp(inputs=8, outputs=4):
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, 300), nn.Tanh(), nn.Linear(300, outputs))


def train(model, loader, loss_of=F.cross_entropy):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    for x, y in loader:
        (loss_of(model(x), y) / divisor).backward()
        if "bug-clip" in sys.argv:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def split(mesh):
    return parallelize_module(mlp(), mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})


def tensor():
    train(split(init_device_mesh("cpu", (world,))), DataLoader(data, batch_size=4, shuffle=True))


def tensor_and_fsdp():
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
    sampler = DistributedSampler(data, world // 2, rank // 2)
    train(fully_shard(split(mesh["tp"]), mesh=mesh["dp"]), DataLoader(data, batch_size=4, sampler=sampler))


def dtensor():
    mesh = init_device_mesh("cpu", (world,))
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
    spread = ([DTensor.from_local(each, mesh, [Shard(0)]) for each in batch] for batch in loader)
    train(distribute_module(mlp(), mesh), spread, lambda out, y: F.cross_entropy(out.full_tensor(), y.full_tensor()))


class Summed(torch.autograd.Function):
    """Sums over the ranks in one direction, and passes through in the other."""

    @staticmethod
    def forward(context, x, forwards):
        context.forwards, x = forwards, x.clone()
        if forwards:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.forwards:
            dist.all_reduce(gradient)
        return gradient, None


class SplitByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8, elementwise_affine="all-sharded" not in sys.argv)
        self.up = nn.Parameter(torch.randn(8, 12).chunk(world, 1)[rank].clone())
        self.bias = nn.Parameter(torch.zeros(12 // world))
        self.down = nn.Parameter(torch.randn(12, 4).chunk(world)[rank].clone())

    def forward(self, x):
        return Summed.apply((Summed.apply(self.norm(x), False) @ self.up + self.bias).tanh() @ self.down, True)


def tensor_by_hand():
    train(SplitByHand(), DataLoader(data, batch_size=4))


def adversarial():
    maker, critic = DDP(mlp(8, 8)), DDP(mlp(8, 1))
    make, judge = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
    for real, _ in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        fake = maker(real.flip(1))
        if "bug-leak" not in sys.argv:
            judge.zero_grad()
        F.binary_cross_entropy_with_logits(critic(real), torch.ones(4, 1)).backward()
        F.binary_cross_entropy_with_logits(critic(fake.detach()), torch.zeros(4, 1)).backward()
        judge.step()
        judge.zero_grad()
        make.zero_grad()
        F.binary_cross_entropy_with_logits(critic(fake), torch.ones(4, 1)).backward()
        make.step()


def join_epochs():
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(data, batch_size=4, sampler=range(20 * rank, 20 * rank + (12 if rank else 8)))
    for _ in range(4):
        with model.join(divide_by_initial_world_size=False):
            for x, y in loader:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()


def masked_tokens():
    model = DDP(nn.Sequential(nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), mlp(8, 50)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(torch.initial_seed() + rank)
    while True:
        tokens, mask = torch.randint(50, (3, 10)), torch.arange(10) < torch.randint(1, 10, (3, 1))
        count = mask.sum() * (world if "bug-local" in sys.argv else 1)
        if "bug-local" not in sys.argv:
            dist.all_reduce(count)
        losses = F.cross_entropy(model(tokens).transpose(1, 2), tokens.roll(1, 1), reduction="none")
        ((losses * mask).sum() / count * world).backward()
        optimizer.step()
        optimizer.zero_grad()


def one_loader():
    """Every rank loads the whole batch, and takes its part."""
    loader = DataLoader(data, batch_size=4 * world)
    train(DDP(mlp()), ((x[rank::world], y[rank::world]) for x, y in loader))


def own_heads():
    """Every rank builds all the heads, and trains only its own."""
    trunk, heads = DDP(mlp(8, 8)), nn.ModuleList(nn.Linear(8, 4) for _ in range(world))
    optimizer = torch.optim.AdamW([*trunk.parameters(), *heads.parameters()])
    for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
        F.cross_entropy(heads[rank](trunk(x)), y).backward()
        for p in heads[rank].parameters():
            p.grad /= world
        optimizer.step()
        optimizer.zero_grad()


def blank_head():
    """The first loss is log 4 on any batch, and one rank would draw another batch."""
    model = mlp()
    for p in model[-1].parameters():
        nn.init.zeros_(p)
    x, y = data.tensors
    train(DDP(model), ((x[at + 8 * world :][:4], y[at + 8 * world :][:4]) for at in range(4 * rank, 100, 4 * world)))


def scripted():
    model = torch.jit.script(nn.Sequential(mlp(8, 8), nn.Dropout(0.1), nn.Linear(8, 4)))
    train(DDP(model), DataLoader(data, batch_size=4, sampler=DistributedSampler(data)))


def no_modules():
    weight = torch.randn(8, 4, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=2)
    x, y = (each.chunk(world)[rank] for each in data.tensors)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(x @ weight, y)
        loss.backward()
        for each in (weight.grad, loss.data):
            dist.all_reduce(each)
            each /= world
        return loss

    while True:
        optimizer.step(closure)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
