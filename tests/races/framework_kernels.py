"""Functions for --call on the other frameworks' arrays."""


def torch_sum(x):
    import torch.distributed as dist

    dist.all_reduce(x)
    return x


def mlx_sum(x):
    import mlx.core as mx

    return mx.distributed.all_sum(x)


def jax_sum(x):
    import jax.numpy as jnp
    from jax.experimental.multihost_utils import process_allgather

    return jnp.asarray(process_allgather(x)).sum(axis=0, dtype=x.dtype)


def only_its_own(x):
    return x


_waits_before_each_call = []


def counts_synchronisations(x):
    """Fails unless 16 calls in a row come with no wait for the device between them, and the next after one."""
    import stand_in_cuda

    assert stand_in_cuda.gpu_of(x) is not None, "the input is not on the GPU"
    _waits_before_each_call.append(stand_in_cuda.synchronisations)
    *earlier, waits = _waits_before_each_call
    assert not earlier or (waits > earlier[-1]) == (len(earlier) % 16 == 0), _waits_before_each_call
    return torch_sum(x)


def fails_in_a_refusals_words(x):
    if x.numel() > 16:
        raise RuntimeError("CUDA error: operation not supported")
    return torch_sum(x)


def mlx_gather(x):
    import mlx.core as mx

    return mx.distributed.all_gather(x)
