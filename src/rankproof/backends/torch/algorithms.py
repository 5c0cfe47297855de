"""NCCL's algorithms and protocols, and the variables that force them."""

import os
import re
from collections.abc import Callable, Sequence

from rankproof.backends.traits import Algorithm, Variables
from rankproof.model.cases import Case
from rankproof.model.sweep import Library

_GATHERING = ("all_reduce", "all_gather", "reduce_scatter")
# NCCL cannot be asked. PAT needs one GPU per host, and NVLSTree and CollNet several hosts, so none of those runs here.
_ALGORITHMS = {
    "Ring": ((*_GATHERING, "broadcast", "reduce"), ("Simple", "LL", "LL128")),
    "Tree": (("all_reduce",), ("Simple", "LL", "LL128")),
    "NVLS": (_GATHERING, ("Simple",)),
}
# Earlier releases run the ring in place of an algorithm that is unavailable.
_REFUSES_SINCE = [2, 24]


class NcclAlgorithms:
    def offered(self) -> list[Algorithm]:
        return [
            Algorithm(f"{name} {protocol}", (("NCCL_ALGO", name), ("NCCL_PROTO", protocol)), (), ops)
            for name, (ops, protocols) in _ALGORITHMS.items()
            for protocol in protocols
            if protocol != "LL128" or _asks_for_ll128()
        ]

    def left_out(self) -> list[str]:
        if _asks_for_ll128():
            return []
        return ["LL128 was not forced, since it can corrupt data without NVLink: NCCL_PROTO=LL128 asks for it"]

    def is_forcing(self, name: str, value: str) -> bool:
        return name in ("NCCL_ALGO", "NCCL_PROTO") and re.fullmatch(r"[\w-]{1,64}", value) is not None

    def reached_by(self, variables: Variables) -> Callable[[Case], bool]:
        # torch makes an uneven call of broadcasts or reduces, which have only the ring.
        is_ring = dict(variables).get("NCCL_ALGO", "Ring") == "Ring"
        return lambda case: is_ring or not case.uneven

    def may_fall_back(self, libraries: Sequence[Library]) -> bool:
        releases = (library.version.split(".") for library in libraries if library.name == "NCCL")
        return any(list(map(int, release[:2])) < _REFUSES_SINCE for release in releases)


def _asks_for_ll128() -> bool:
    """Whether the user has named LL128. That skips NCCL's check that the hardware suits it."""
    return os.environ.get("NCCL_PROTO", "").lower() == "ll128"
