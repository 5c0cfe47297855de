"""JACCL needs Macs, so this checks our choice against the rules of `init` in MLX's jaccl.cpp."""

import json

import pytest

from rankproof.backends.mlx.transport import launched_transport, select_transport
from rankproof.errors import UsageError


def cabling(size, joined):
    return [[joined(i, j) if i != j else None for j in range(size)] for i in range(size)]


MESH = cabling(4, lambda i, j: "rdma_en2")
RING = cabling(4, lambda i, j: ["rdma_en2", "rdma_en3"] if (i - j) % 2 else None)
LOPSIDED_MESH = cabling(4, lambda i, j: ["rdma_en2"] * (2 if i + j == 1 else 1))
LINE = cabling(4, lambda i, j: "rdma_en2" if abs(i - j) == 1 else None)


@pytest.fixture
def environ(tmp_path):
    def make(devices, name="MLX_IBV_DEVICES", **others):
        path = tmp_path / "devices.json"
        path.write_text(json.dumps(devices))
        return {name: str(path), **others}

    return make


@pytest.mark.parametrize(
    ("devices", "variables", "transport"),
    [
        (MESH, {}, "mlx-jaccl"),
        (MESH, {"MLX_JACCL_RING": "1"}, "mlx-jaccl-ring"),
        (MESH, {"MLX_JACCL_RING": "0"}, "mlx-jaccl-ring"),
        (MESH, {"JACCL_RING": ""}, "mlx-jaccl-ring"),
        (MESH, {"name": "JACCL_IBV_DEVICES"}, "mlx-jaccl"),
        (RING, {}, "mlx-jaccl-ring"),
        (LOPSIDED_MESH, {"MLX_JACCL_RING": "1"}, "mlx-jaccl"),
    ],
)
def test_the_transport_is_the_one_that_mlx_would_pick(environ, devices, variables, transport):
    assert launched_transport(environ(devices, **variables)) == transport


def test_without_rdma_devices_it_is_the_tcp_ring():
    assert launched_transport({"MLX_RANK": "0"}) == "mlx-ring"


@pytest.mark.parametrize("name", ["mlx-jaccl", "mlx-jaccl-ring"])
@pytest.mark.parametrize("variables", [{}, {"JACCL_RING": "0", "MLX_JACCL_RING": "1"}])
def test_asking_for_a_transport_steers_mlx_to_it(environ, name, variables):
    steered = environ(MESH, **variables)
    assert select_transport(name, steered) == "jaccl"
    assert launched_transport(steered) == name


@pytest.mark.parametrize(
    ("name", "devices", "reason"),
    [
        ("mlx-jaccl", RING, "no full mesh"),
        ("mlx-jaccl-ring", LINE, "no ring"),
        ("mlx-jaccl-ring", LOPSIDED_MESH, "no ring"),
        ("mlx-jaccl", [[None]], "no full mesh"),
        ("mlx-jaccl", [[None, "a"]], "one entry a rank"),
        ("mlx-jaccl-ring", [[None, 3], [3, None]], "null, a name or a list"),
    ],
)
def test_cabling_on_which_mlx_would_fall_back_or_fail_is_refused(environ, name, devices, reason):
    with pytest.raises(UsageError, match=reason):
        select_transport(name, environ(devices))
