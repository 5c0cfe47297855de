"""What a back end leaves out as lacking, the real library refuses. A call that it accepts must be swept."""

import pytest
from support.excluded import excluded, outcomes

from rankproof.backends.catalog import traits_of

REFUSED = {
    "gloo": [
        "no prod of complex numbers",
        "no complex gather",
        "no complex all_to_all",
        "sparse tensors are only summed",
        "this call takes only a contiguous input",
        "gloo fills only lists of tensors of one size",
        *(
            f"{dtype} only in send_recv"
            for dtype in ("int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
        ),
    ],
    "mlx-ring": ["no reduce_scatter"],
    "jax": ["a sum of bool is an integer"],
}
_NO_NAME = [f"no {name}" for name in ("prod", "band", "bor", "bxor", "land", "lor", "lxor", "avg")]
_FLOAT8 = ["no float8_e4m3fn", "no float8_e5m2"]
# The library has no function, argument or constant by which to ask for it.
UNSPEAKABLE = {
    "mpi": [
        "only integers have two names", "no avg", "no bfloat16", *_FLOAT8, "uneven pieces need the v form",
        "only Sendrecv works in place",
    ],
    "gloo": [
        "no logical reductions", "complex numbers have no max to mix with", "this call takes no output buffer",
        "this call is given a copy, and blocks",
    ],
    "mlx-ring": [
        *_NO_NAME, *_FLOAT8, "no complex128", "only all_reduce reuses a donated input", "no uneven pieces",
        "this call takes no output buffer", "no broadcast", "no reduce", "no gather", "no scatter", "no all_to_all",
    ],
    "jax": [
        *_NO_NAME, "no max", "no min", "this call takes no output buffer", "JAX arrays have no offsets or strides",
        "only an input of the result's shape can be donated", "no broadcast", "no reduce", "no gather", "no scatter",
    ],
}  # fmt: skip
# Trying it could abort, hang or overrun a buffer.
UNSAFE = {
    "mpi": ["only logical reductions of bool", "MPI's own reductions take no derived datatypes"],
    "gloo": [
        "only all_gather has a choice of working in place",
        "this call takes only pieces of one size",
        "this call takes only contiguous tensors",
    ],
    "jax": ["no uneven pieces"],
}


@pytest.mark.parametrize("backend", UNSPEAKABLE)
def test_every_reason_for_leaving_a_call_out_is_tried_or_accounted_for(backend):
    listed = [reason for table in (REFUSED, UNSPEAKABLE, UNSAFE) for reason in table.get(backend, ())]
    assert sorted(excluded(traits_of(backend).capabilities(2, None))) == sorted(listed)


@pytest.mark.parametrize("backend", REFUSED)
@pytest.mark.slow_except("mlx-ring")
def test_the_library_refuses_every_case_that_is_left_out(backend, tmp_path):
    found = outcomes(backend, tmp_path, "|".join(REFUSED[backend]))
    assert found.keys() == set(REFUSED[backend])
    accepted = {
        case: ends
        for cases in found.values()
        for case, ends in cases.items()
        if not ends.isdisjoint({"right", "wrong"})
    }
    assert accepted == {}
