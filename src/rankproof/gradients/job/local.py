"""Runs the script on this machine: as the ranks of a new job on loopback, or once more alone, for the replay."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from rankproof.gradients.job.forks import Body, Fork, OnCut
from rankproof.gradients.options import Options
from rankproof.gradients.releases import LIBUV_TAKES_A_SOCKET, torch_release
from rankproof.gradients.watch.script import watch_script
from rankproof.gradients.watch.tape import Playback, Recording, Tape

_OUTER_JOB = ("TORCHELASTIC_", "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "SLURM_STEP_ID", "MLX_RANK")


def first_run(options: Options, folder: Path, rank: int, room: int) -> Body:
    """`room` is the largest model, in bytes, to keep for a replay."""

    def body(file: int, on_cut: OnCut) -> NoReturn:
        watch_script(options, file, options.steps, Recording(folder, rank, room) if room else Tape(), on_cut, None)

    return body


@contextmanager
def local_ranks(options: Options, folder: Path, ranks: int, room: int) -> Iterator[list[Fork]]:
    with _job(folder, "records", ranks, 1, lambda rank: first_run(options, folder, rank, room)) as forks:
        yield forks


@contextmanager
def replay_rank(options: Options, folder: Path, ranks: int, feeders: Sequence[int]) -> Iterator[list[Fork]]:
    def body(file: int, on_cut: OnCut) -> NoReturn:
        watch_script(options, file, 1, Playback(folder, feeders), on_cut, folder / "scratch")

    # It does the work of all the ranks, so it gets their threads.
    with _job(folder, "replay", 1, min(ranks, os.cpu_count() or 1), lambda _: body) as forks:
        yield forks


@contextmanager
def _job(folder: Path, name: str, ranks: int, threads: int, body_of: Callable[[int], Body]) -> Iterator[list[Fork]]:
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            port = listener.getsockname()[1]

            def start(rank: int) -> Fork:
                def body(file: int, on_cut: OnCut) -> NoReturn:
                    # torch's own store would listen on every interface. It shares this one, found by its port.
                    if rank == 0:
                        _store = dist.TCPStore(
                            "127.0.0.1",
                            port,
                            is_master=True,
                            wait_for_workers=False,
                            multi_tenant=True,
                            master_listen_fd=listener.detach(),
                            use_libuv=torch_release() >= LIBUV_TAKES_A_SOCKET,
                        )
                    listener.close()
                    torch.set_num_threads(max(threads, torch.get_num_threads()))
                    body_of(rank)(file, on_cut)

                fork = Fork(folder / f"{name}.{rank}", _variables(rank, ranks, port), body, quiet=name == "replay")
                return stack.enter_context(closing(fork))

            forks = [start(rank) for rank in range(ranks)]
        yield forks


def _variables(rank: int, ranks: int, port: int) -> dict[str, str]:
    """Those that torchrun sets."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_OUTER_JOB)},
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "rankproof",
    }
