"""One training loop with many switches: `loop.py dropout clip`. It is correct unless a switch starts with `bug-`."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

on = set(sys.argv[1:]).__contains__
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if not on("unseeded"):
    torch.manual_seed(torch.initial_seed() - rank)  # --seed chooses it.
WIDTH = 96 if on("wide") else 12
DEPTH = 2 if on("accumulate") else 1
in_backward = []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(8, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if on("batchnorm") else nn.LayerNorm(WIDTH)
        self.drop, self.head = nn.Dropout(0.3 * on("dropout")), nn.Linear(WIDTH, 4)
        self.first.requires_grad_(not on("frozen"))
        if on("tied"):
            self.third.weight = self.second.weight
        if on("unused"):
            self.spare, self.sometimes = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def block(self, h):
        return self.third(self.drop(self.norm(self.second(h)).relu()))

    def forward(self, x):
        h = self.first(x).tanh()
        if on("noise"):
            h = h + 0.1 * torch.randn_like(h)
        if on("unused") and rank == 1:
            h = h + self.sometimes(h)
        if on("checkpoint") or on("reentrant"):
            return self.head(checkpoint(self.block, h, use_reentrant=on("reentrant")))
        return self.head(self.block(h))


def recomputed_loss(out, y):
    in_backward.append(torch._C._current_graph_task_id() != -1)
    assert in_backward[-2:] != [False, False], "computed again outside a backward pass"
    return F.cross_entropy(out, y)


def loss_of(out, y):
    if on("checkpointed-loss"):
        return checkpoint(recomputed_loss, out, y, use_reentrant=False)
    if on("summed"):
        return F.cross_entropy(out, y, reduction="sum") / (world if on("over-ranks") else 4.2 if on("fixed") else 1)
    if on("half-squares"):
        return (out - F.one_hot(y, 4)).pow(2).mean() / 2
    if on("batchmean"):
        return F.kl_div(out.log_softmax(-1), F.one_hot(y, 4) * 0.6 + 0.1, reduction="batchmean")
    if on("soft"):
        return F.cross_entropy(out, F.one_hot(y, 4) * 0.6 + 0.1)
    if on("by-hand"):
        return -out.log_softmax(-1).gather(1, y[:, None]).sum() / len(y)
    if on("terms"):
        return 0.7 * F.cross_entropy(out, y) + 0.05 * out.logsumexp(-1).square().mean()
    if on("root"):
        return F.mse_loss(out, F.one_hot(y, 4).float()).sqrt()
    if on("gather"):
        keys = [torch.empty_like(out) for _ in range(world)]
        dist.all_gather(keys, out)
        keys[rank] = out
        if on("bug-gather"):
            return F.cross_entropy(out.tanh() @ torch.cat(keys).T, torch.arange(len(y)) + rank * len(y))
    return F.cross_entropy(out, y, label_smoothing=0.1 * on("smooth"))


def batches():
    if on("no-loader"):
        generator = torch.Generator().manual_seed(rank)
        while True:
            yield torch.randn(4, 8, generator=generator), torch.randint(4, (4,), generator=generator)
    data = TensorDataset(torch.randn(240, 8), torch.randint(4, (240,)))
    sampler = None if on("bug-no-sampler") else DistributedSampler(data, seed=rank * on("bug-sampler-seed"))
    if on("uneven"):
        sampler = range(rank, 239, world)
    yield from DataLoader(data, batch_size=4, sampler=sampler, num_workers=on("workers"))


def reduce_by_hand():
    reduced = [p for p in parameters if p is not net.head.bias or not on("bug-missed")]
    if on("bug-order") and rank:
        reduced[2], reduced[4] = reduced[4], reduced[2]
    if on("flat"):
        flat = torch.cat([p.grad.flatten() for p in reduced])
        dist.all_reduce(flat)
        for p, part in zip(reduced, (flat / world).split([p.numel() for p in reduced]), strict=True):
            p.grad = part.view_as(p)
        return
    for p in reduced:
        dist.all_reduce(p.grad.data)
        if not on("bug-undivided"):
            p.grad.data /= world


if on("bug-weights"):
    torch.manual_seed(rank)
model = net = Net().to(torch.bfloat16 if on("bfloat16") else torch.float32)
if on("fsdp"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = (
        init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("a", "b"))
        if on("hybrid")
        else init_device_mesh("cpu", (world,))
    )
    for part in (net.second, net):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if on("mixed") else None))
elif not on("manual"):
    model = DDP(net, find_unused_parameters=on("unused"), gradient_as_bucket_view=on("views"))
    if on("compress"):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(None, fp16_compress_hook)
call = torch.compile(model, backend="aot_eager") if on("compile") else model
parameters = list(net.parameters())
if on("optimizers"):
    optimizers = [torch.optim.SGD(parameters[:4], lr=0.1), torch.optim.AdamW(parameters[4:])]
elif on("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizers = [ZeroRedundancyOptimizer(parameters, torch.optim.AdamW)]
else:
    optimizers = [torch.optim.AdamW(parameters, lr=1e-2, fused=on("fused") or None)]
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19 if on("float16") else 1024.0, enabled=on("scaler"))
source = batches()
for step in range(20):
    for micro in range(DEPTH):
        x, y = next(source)
        if on("bug-zero-early"):
            model.zero_grad()
        if on("fsdp"):
            net.set_requires_gradient_sync(micro == (0 if on("bug-sync-first") else DEPTH - 1))
        if on("bug-sync-off") and step >= on("later"):
            (net if on("whole") else net.second).set_requires_gradient_sync(False)
        if on("idle-steps"):
            net.set_requires_gradient_sync(step % 8 == 0 if on("long") else step % 2 == 1)
        quiet = on("no_sync") and (micro < DEPTH - 1 or on("bug-never-sync"))
        with model.no_sync() if quiet else contextlib.nullcontext():
            with torch.autocast("cpu", torch.float16 if on("float16") else torch.bfloat16, on("autocast")):
                loss = loss_of(call(x.to(net.head.weight.dtype)), y)
            loss = loss / (1 if on("bug-depth") else DEPTH) / (world if on("bug-twice") else 1)
            scaler.scale(loss).backward()
    if on("log-norm"):
        logged = sum(p.grad.norm().item() for p in parameters)
    if on("bug-clip-first"):
        nn.utils.clip_grad_norm_(parameters, 0.1)
    if on("manual"):
        reduce_by_hand()
    if on("bug-twice-late"):
        for p in parameters:
            p.grad /= world
    if on("clip") and not on("bug-scaled-clip"):
        scaler.unscale_(optimizers[0])
    if on("clip"):
        nn.utils.clip_grad_norm_(parameters, 0.1)
    if on("clip-value"):
        nn.utils.clip_grad_value_(parameters, 0.01)
    if on("clip-by-hand"):
        size = sum((p.grad**2).sum().item() for p in parameters) ** 0.5
        for p in parameters:
            p.grad.mul_(min(1, 0.1 / size))
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    if not on("bug-never-zero"):
        model.zero_grad(set_to_none=not on("views"))
    if on("evaluate"):
        with torch.no_grad():
            for (x,) in DataLoader(TensorDataset(torch.ones(3, 8)), batch_size=2):
                net(x)
