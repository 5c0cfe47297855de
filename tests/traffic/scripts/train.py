"""Trains small models in several ways, one after another, and prints a digest of each rank's last weights.

Arguments: the number of steps, and the ways. `FAULT@STEP` among them plants that fault on rank 1.
"""

import hashlib
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from planting import FAULTS, damage_next
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

STEPS, WORDS = int(sys.argv[1]), sys.argv[2:]
FAULT, _, FAULT_STEP = next((word for word in WORDS if "@" in word), "@0").partition("@")
WIDTH = 48
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()


def build(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Linear(WIDTH, 12 * WIDTH), nn.GELU(), nn.Linear(12 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)
    return nn.Sequential(*layers).to(dtype)


def train(
    model,
    *,
    optimizer=None,
    first_step=1,
    steps=STEPS,
    shares_batch=False,
    scaler=None,
    reduce=None,
    context=nullcontext,
):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(0 if shares_batch else RANK)
    dtype = next(model.parameters()).dtype
    for step in range(first_step, steps + 1):
        batch = torch.randn(6, WIDTH, generator=data).to(dtype)
        if RANK == 1 and step == int(FAULT_STEP):
            plant(model, batch)
        with context():
            loss = (model(batch).float() - batch.roll(1, 1)).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
        if "saving" in WORDS:
            open(os.devnull, "w").close()  # A file between the gradient and the update must not excuse the next.
        if reduce:
            reduce(step)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        if "saving" in WORDS and RANK == 0:
            torch.save(model.state_dict(), f"step-{step}.pt")
    return model


def plant(model, batch):
    if FAULT in FAULTS:
        damage_next(FAULT)
    elif FAULT == "weight":
        list(model.parameters())[2].detach().view(torch.int32)[3, 5] ^= 1
    elif FAULT in ("nan", "inf"):
        batch[0, 0] = float(FAULT)
    elif FAULT == "inf-gradient":
        next(model.parameters()).register_hook(lambda gradient: gradient.abs() + float("inf"))


def ddp():
    return train(DistributedDataParallel(build(), bucket_cap_mb=0.05))


def sgd():
    model = DistributedDataParallel(build())
    return train(model, optimizer=torch.optim.SGD(model.parameters(), 0.01))


def meant_values():
    """A metric that is a NaN before there is an optimizer, and infinities in a weight and in every step's traffic."""
    dist.all_reduce(torch.tensor([float("nan") if RANK else 0.0]))
    model = build()
    model.mask = nn.Parameter(torch.full((3,), float("-inf")), requires_grad=False)
    return train(DistributedDataParallel(model), reduce=lambda step: dist.all_reduce(torch.full((99,), float("-inf"))))


def past_the_wrapper():
    return train((wrapper := DistributedDataParallel(build())).module) and wrapper


def one_step_without_sync():
    model = DistributedDataParallel(build())
    contexts = iter([model.no_sync()])
    return train(model, context=lambda: next(contexts, nullcontext()))


def ddp_views():
    return train(DistributedDataParallel(build(), gradient_as_bucket_view=True, find_unused_parameters=True))


def static_graph():
    return train(DistributedDataParallel(build(), static_graph=True))


def bfloat16():
    return train(DistributedDataParallel(build(torch.bfloat16)))


def scaler():
    # The scale doubles until it overflows, again and again.
    growing = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
    model = train(
        DistributedDataParallel(build()), scaler=growing, context=lambda: torch.autocast("cpu", torch.float16)
    )
    assert growing.get_scale() < 2.0 ** (20 + STEPS // 2), "it never overflowed"
    return model


def hooked(hook, state=None):
    model = DistributedDataParallel(build())
    model.register_comm_hook(state, hook)
    return train(model)


def fp16_hook():
    return hooked(default_hooks.fp16_compress_hook)


def power_sgd():
    return hooked(powerSGD_hook.powerSGD_hook, powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2))


def post_local_sgd():
    alone, _ = dist.new_subgroups(1)
    return hooked(post_localSGD_hook.post_localSGD_hook, post_localSGD_hook.PostLocalSGDState(None, alone, 4))


def uneven():
    model = DistributedDataParallel(build())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(2):
        with model.join():
            train(model, optimizer=optimizer, steps=STEPS // 2 + 2 * RANK)
    return model


def by_hand():
    model, group = build(), dist.new_group()

    def reduce(step):
        for work in [dist.all_reduce(tensor.grad, dist.ReduceOp.AVG, group, True) for tensor in model.parameters()]:
            work.wait()

    return train(model, reduce=reduce)


def private_adapter():
    """Each rank has its own. Its first half gets no gradient in step 1, and so changes alike on all of them."""
    model = nn.Sequential(build(), nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))
    nn.init.zeros_(model[2].weight)

    def reduce(step):
        for tensor in model[0].parameters():
            dist.all_reduce(tensor.grad, dist.ReduceOp.AVG)

    return train(model, reduce=reduce)


def new_optimizers():
    model = DistributedDataParallel(build())
    for step in range(1, STEPS + 1):
        train(model, steps=step, first_step=step)
    return model


def local_sgd():
    model = DistributedDataParallel(build())

    def average(step):
        for tensor in model.parameters() if step % 5 == 0 else ():
            dist.all_reduce(tensor.data, dist.ReduceOp.AVG)
        dist.all_reduce(torch.ones(1))

    return train(model, reduce=average, context=model.no_sync)


def local_heads():
    """From step 6 the ranks train apart. Two parameters rest from then on, and one of them resumes in step 8."""
    model = build()

    def reduce(step):
        for tensor in model.parameters() if step < 6 else ():
            dist.all_reduce(tensor.grad, dist.ReduceOp.AVG)
        dist.all_reduce(torch.ones(1))
        for tensor, back_in in ((model[0].weight, 8), (model[0].bias, 99)):
            if 6 <= step < back_in:
                tensor.grad = None

    return train(model, reduce=reduce)


def sharded_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(build())
    return train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = build(), init_device_mesh("cpu", (RANKS,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return train(model)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(build(), init_device_mesh("cpu", (RANKS,)), plan), shares_batch=True)


def compiled():
    from torch.distributed import _functional_collectives as functional

    @torch.compile(backend="aot_eager", fullgraph=True)
    def mean(tensor):
        return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) / (2 * RANKS)

    model = build()

    def reduce(step):
        for tensor in model.parameters():
            tensor.grad = mean(tensor.grad.flatten()).view_as(tensor)

    return train(model, reduce=reduce)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = build()
    schedule = ScheduleGPipe(PipelineStage(model, RANK, RANKS, torch.device("cpu")), 2, nn.functional.mse_loss)
    optimizer, batch = torch.optim.AdamW(model.parameters(), lr=1e-3), torch.randn(4, WIDTH)
    for _ in range(STEPS):
        schedule.step(*([batch] if RANK == 0 else []), target=batch if RANK == RANKS - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
    return model


def inductor():
    return train(torch.compile(DistributedDataParallel(build())))


def trainer():
    import transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=99, n_positions=16, n_embd=WIDTH, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(99, (301, 16))]
    settings = {"max_steps": STEPS, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"save_steps": STEPS // 2, "eval_strategy": "steps", "eval_steps": STEPS // 2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("trainer", use_cpu=True, ddp_backend="gloo", report_to=[], **settings)
    transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:11]).train()
    return model


def long_run():
    """Fails if the process grows between the first quarter of the steps and the last."""
    import psutil

    sizes = []

    def reduce(step):
        for length in (1, 300, 20_000):
            dist.all_reduce(torch.ones(length))
        if step in (STEPS // 4, STEPS):
            sizes.append(psutil.Process().memory_info().rss)

    model = train(DistributedDataParallel(build()), reduce=reduce)
    assert sizes[1] - sizes[0] < 4 << 20, sizes
    return model


def teacher():
    """Only rank 0 trains, so nobody answers its comparisons of replicas. They must not pile up or delay a save."""
    import psutil

    model, sizes = build(), []
    model.extra = nn.ParameterList(torch.zeros(16_000) for _ in range(30))

    def share(step):
        dist.broadcast(model[3].bias.detach(), 0)
        if step in (STEPS // 2, STEPS):
            open(os.devnull, "w").close()
            sizes.append(psutil.Process().memory_info().rss)

    if RANK == 0:
        train(model[:4], optimizer=torch.optim.SGD(model.parameters(), 0.01), reduce=share)
    else:
        for step in range(1, STEPS + 1):
            share(step)
    assert sizes[1] - sizes[0] < 30 << 20, sizes
    return model


for way in (word for word in WORDS if "@" not in word and word != "saving"):
    weights = (getattr(tensor, "_local_tensor", tensor) for tensor in globals()[way]().parameters())
    data = b"".join(tensor.detach().contiguous().view(torch.uint8).numpy().tobytes() for tensor in weights)
    os.write(1, f"weights {way} {RANK} {hashlib.sha1(data).hexdigest()}\n".encode())
dist.barrier()
dist.destroy_process_group()
