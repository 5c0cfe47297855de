"""One model under each framework: `frameworks.py fsdp1 orig`. It is correct unless a switch starts with `bug-`."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

on = set(sys.argv[2:]).__contains__
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
seed = torch.initial_seed() - rank  # --seed chooses it.
torch.manual_seed(seed)
VOCABULARY, WIDTH = 20, 16
CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)).relu(), 0.1 * on("dropout")))


def language_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY, bias=False))


def batches(share=rank):
    """Sequences of eight tokens. With `bug-padded`, the batches have different numbers of labels."""
    generator = torch.Generator().manual_seed(seed + (0 if on("bug-same-data") else share))
    while True:
        tokens = torch.randint(VOCABULARY, (4, 8), generator=generator)
        lengths = torch.randint(1, 9, (4, 1), generator=generator) if on("bug-padded") else 8
        yield tokens, ((tokens + 1) % VOCABULARY).masked_fill(torch.arange(8) >= lengths, -100)


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()) / (world if on("bug-twice") else 1)


def train(model, data, optimizer=None, before_step=lambda: None, loss=loss_of):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
    for tokens, labels in data:
        loss(model(tokens), labels).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def zero():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    model, stage = language_model(), next(stage for stage in (1, 2, 3) if on(str(stage)))
    sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3, "gradient_clipping": 0.1}
    groups = [{"params": [p for p in model.parameters() if p.dim() == dims]} for dims in (1, 2)]
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups, 1e-2),
        config=config | {"zero_optimization": {"stage": stage, **sizes}, "bf16": {"enabled": on("bfloat16")}},
    )
    for tokens, labels in batches():
        engine.backward(loss_of(engine(tokens), labels) / (3 if on("bug-depth") else 1))
        engine.step()


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(
        language_model(),
        device_id=CPU,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        use_orig_params=on("orig"),
        mixed_precision=MixedPrecision(torch.bfloat16) if on("bfloat16") else None,
    )

    def clip():
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1) if on("bug-clip") else model.clip_grad_norm_(0.1)

    train(model, batches(), before_step=clip)


def dtensor():
    """Tensor parallelism. With `sequence`, each rank has a part of the sequence outside the blocks' layers."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    model, between = language_model(), Shard(1) if on("sequence") else Replicate()
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "3": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    for block in "12":
        plan[f"{block}.up"] = ColwiseParallel(input_layouts=between)
        plan[f"{block}.down"] = RowwiseParallel(output_layouts=between)
        if on("sequence") and not on("bug-plain-norm"):
            plan[f"{block}.norm"] = SequenceParallel(use_local_output=True)
    train(parallelize_module(model, init_device_mesh("cpu", (world,)), plan), batches(rank * on("bug-own-data")))


def stage_of(is_last):
    model = language_model()
    if on("tied"):
        model[3].weight = model[0].weight
    return nn.Sequential(*(model[2:] if is_last else model[:2]))


def pipeline():
    """Two stages, each repeated on half of the ranks. With `tied`, the embedding is also the head."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("data", "stage"))
    is_last = rank % 2
    part = stage_of(is_last)
    shared = part[-1 if is_last else 0].weight
    stage = PipelineStage(part, is_last, 2, CPU, group=mesh.get_group("stage"))
    schedule = (ScheduleGPipe if on("gpipe") else Schedule1F1B)(stage, 4, loss_of, scale_grads=not on("bug-depth"))
    optimizer = torch.optim.AdamW(part.parameters(), 1e-2)
    for tokens, labels in batches(rank // 2):
        schedule.step(target=labels) if is_last else schedule.step(tokens)
        if on("tied") and not on("bug-untied"):
            dist.all_reduce(shared.grad, group=mesh.get_group("stage"))
            shared.grad /= 2 if on("bug-tie-averaged") else 1
        for parameter in part.parameters():
            if world > 2 and not on("bug-unreduced"):
                dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, mesh.get_group("data"))
            parameter.grad *= 4 if on("bug-first-stage") and not is_last else 1
        if on("bug-clip"):
            nn.utils.clip_grad_norm_(part.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def zero_bubble():
    """Four stages in a V, whose backward passes are split into one for the inputs and one for the weights."""
    from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble

    model, places = language_model(), (rank, 3 - rank)
    stages = [PipelineStage(model[place], place, 4, CPU) for place in places]
    schedule = ScheduleZBVZeroBubble(stages, 4, loss_of, scale_grads=not on("bug-depth"))
    optimizer = torch.optim.AdamW([p for place in places for p in model[place].parameters()], 1e-2)
    for tokens, labels in batches(0):
        schedule.step() if rank else schedule.step(tokens, target=labels)
        optimizer.step()
        optimizer.zero_grad()


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = language_model()

    def forward(self, batch):
        return loss_of(self.model(batch[0]), batch[1])


def compiled():
    model = torch.compile(nn.parallel.DistributedDataParallel(WithLoss()), backend="aot_eager")
    train(model, ((batch, None) for batch in batches()), loss=lambda loss, _: loss)


class ShardedSign(torch.optim.Optimizer):
    """Reduces one flat copy of the gradients, updates this rank's part, and gathers the parts."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        flat = torch.empty(sum(parameter.numel() for parameter in parameters))
        for part, parameter in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True):
            part.copy_(parameter.grad.flatten())
        mine = flat.chunk(world)[rank].clone()
        if not on("bug-unreduced"):
            dist.reduce_scatter_tensor(mine, flat)
        dist.all_gather_into_tensor(flat, mine.sign())
        for part, parameter in zip(flat.split([p.numel() for p in parameters]), parameters, strict=True):
            parameter -= 1e-2 * part.view_as(parameter)


def in_optimizer():
    model = language_model()
    train(model, batches(), ShardedSign(model.parameters(), {}))


def zero_by_hand():
    """Each rank updates every second parameter, and then shares it."""
    model = nn.parallel.DistributedDataParallel(language_model())
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters[rank::world], 1e-2)
    for tokens, labels in batches():
        loss_of(model(tokens), labels).backward()
        optimizer.step()
        model.zero_grad()
        for at, parameter in enumerate(parameters[: -1 if on("bug-unshared") else None]):
            dist.broadcast(parameter.data, at % world)


class Gathered(torch.autograd.Function):
    """Joins the ranks' parts of a sequence."""

    @staticmethod
    def forward(context, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.contiguous()
        if not on("bug-backward"):
            dist.all_reduce(gradient)
        return gradient.chunk(world, 1)[rank]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        keys, values = Gathered.apply(self.key(x)), Gathered.apply(self.value(x))
        return x + F.scaled_dot_product_attention(self.query(x), keys, values)


def context():
    """Each rank has a part of every sequence, and attends to all of it."""
    model = language_model().insert(1, Attention())
    parts = ([whole.chunk(world, 1)[rank] for whole in batch] for batch in batches(0))
    train(nn.parallel.DistributedDataParallel(model), parts)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
