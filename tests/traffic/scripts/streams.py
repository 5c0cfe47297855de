"""What only a job on GPUs does. Run it through `as_on_a_gpu.py`."""

import time
from contextlib import suppress

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.SGD([weight])

# A call follows another on one tensor, whose work is dropped. NCCL runs them in order.
shard, whole = torch.zeros(500), torch.ones(1000)
dist.all_reduce(shard, async_op=True)
time.sleep(0.2)
dist.all_gather_single(whole, shard, async_op=True).wait()
dist.all_gather_single(whole, shard)

# Another group's call on a dropped call's memory is checked, since the allocator may have given it out again.
dist.all_reduce(shard, group=(rarely_used := dist.new_group()), async_op=True)
time.sleep(0.2)
dist.all_reduce(shard)

# A capture that fails to begin, as in this build of torch, and a call that must still be checked.
graph = object.__new__(torch.cuda.CUDAGraph)
graph._tracker = None
with suppress(AttributeError):
    graph.capture_begin()
optimizer.step()
dist.all_reduce(shard)

# A long capture of a step, straight after a call.
dist.all_reduce(whole)
torch._C._CUDAGraph.capture_begin = lambda *_, **__: setattr(SlowEvent, "is_capturing", True)  # noqa: F821
torch._C._CUDAGraph.capture_end = lambda *_: setattr(SlowEvent, "is_capturing", False)  # noqa: F821
graph.capture_begin()
for _ in range(3):
    optimizer.step()
    time.sleep(0.5)
graph.capture_end()
dist.barrier()
dist.destroy_process_group()
