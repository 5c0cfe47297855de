"""What a back end leaves out as lacking, the real library refuses. A call that it accepts must be swept."""

import pytest
from support.excluded import outcomes

# Left untried: calls that rankproof cannot spell or has no right answer for, and those that may abort or hang.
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


@pytest.mark.parametrize("backend", REFUSED)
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
