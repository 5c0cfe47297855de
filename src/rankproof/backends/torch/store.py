"""torch's rendezvous store: where the ranks meet before any collective, and a side channel between them afterwards."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist

from rankproof.errors import UsageError, first_line
from rankproof.jobs.joining import JoinError, host_name

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
# How long a word from rank 0 may take to reach the others, who poll for it.
_SECONDS_TO_HEAR = 4 * _LONGEST_PAUSE
_NOTICE = "rankproof/session-of-{}"
# Every rank that gives up asks the one store about each of these.
_RANKS_SEARCHED = 256
_MUTING = threading.Lock()


def open_store(rank: int, size: int, seconds: float) -> Any:
    """The store at MASTER_ADDR, which torchrun's agent hosts, or else rank 0."""
    address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not (address and port):
        raise UsageError("torch needs MASTER_ADDR and MASTER_PORT: set them, or start the job with torchrun")
    if not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise UsageError(f"MASTER_PORT is {port!r}, which is no port number")
    hosts_it = rank == 0 and not _agent_hosts_store()
    # torch's client would wait too, but prints a page of C++ frames for each attempt.
    if not hosts_it and (reason := _why_unreachable(address, int(port), seconds)):
        clue = f"nothing answers at {address}:{port} ({reason}): check MASTER_ADDR, MASTER_PORT and the firewall"
        raise JoinError({rank: host_name()}, {0} - {rank}, size, seconds, clue)
    try:
        return dist.TCPStore(
            address,
            int(port),
            is_master=hosts_it,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )
    except RuntimeError as error:
        failure = f"cannot open the job's store at {address}:{port}"
        raise UsageError(f"{failure}: check MASTER_ADDR and MASTER_PORT ({first_line(error)})") from error


def meet(store: Any, rank: int, size: int, seconds: float, *, owns_stderr: bool = True) -> str:
    """Wait for every rank, and return a prefix for keys that no earlier use of this store has had.

    torchrun keeps its store when it restarts the ranks, and its count of restarts differs from host to host. So rank 0
    posts a random name, and each other rank signs in under it. A name that a rank has signed before is an old one, and
    only a living rank 0 declares the list complete. Raises `JoinError` if it is not complete within `seconds`.

    `owns_stderr` is false beside a running script, whose output would be muted along with torch's warnings.
    """
    muted = _without_torchs_warnings if owns_stderr else nullcontext
    try:
        with muted():
            store.set(f"rankproof/size/{rank}", str(size))
        session, hosts = _lead(store, size, seconds) if rank == 0 else _follow(store, rank, size, seconds, muted)
        if hosts:
            raise JoinError(hosts, set(range(size)) - hosts.keys(), size, seconds, *_clues(store, session, size))
    except dist.DistError as error:
        host = "torchrun's agent" if _agent_hosts_store() else "rank 0"
        cause = f"{host}, which hosts the job's store, has left"
        clue = "its output says why: it may have given up waiting"
        raise JoinError({rank: host_name()}, (), size, seconds, clue, cause=cause) from error
    return session


def _lead(store: Any, size: int, seconds: float) -> tuple[str, dict[int, str]]:
    """The session, and if some ranks are missing, the hosts of the rest."""
    session = f"rankproof/{uuid.uuid4().hex}"
    _sign_in(store, session, 0)
    store.set(_NOTICE.format(size), session)
    hosts: dict[int, str] = {}
    if not any(store.add(f"{session}/present", 0) == size for _ in _polls(seconds)):
        keys = {rank: f"{session}/host/{rank}" for rank in range(size)}
        hosts = {rank: store.get(key).decode() for rank, key in keys.items() if store.check([key])}
        if len(hosts) == size:
            hosts = {}  # The last one came just now.
    store.set(f"{session}/outcome", msgspec.json.encode(hosts))
    if hosts:
        time.sleep(_SECONDS_TO_HEAR)  # The store may end with this process.
    return session, hosts


def _follow(
    store: Any, rank: int, size: int, seconds: float, muted: Callable[[], AbstractContextManager[None]]
) -> tuple[str, dict[int, str]]:
    notice, session, signed, was_over = _NOTICE.format(size), "", False, False
    hosts: dict[int, str] | None = None
    clues: list[str] = []
    deadline = time.monotonic() + seconds
    for _ in _polls(float("inf")):
        with muted():
            if store.check([notice]) and (posted := store.get(notice).decode()) != session:
                session, hosts = posted, None
                was_over = store.check([f"{session}/outcome"])
                signed = not was_over and _sign_in(store, session, rank)
                if signed:
                    deadline = time.monotonic() + seconds + 2 * _SECONDS_TO_HEAR  # Rank 0 gives up before this.
            if session and store.check([f"{session}/outcome"]):
                hosts = msgspec.json.decode(store.get(f"{session}/outcome"), type=dict[int, str])
            if time.monotonic() > deadline and not hosts:
                clues = list(_clues(store, session, size))
        if signed and hosts is not None:
            return session, hosts
        if time.monotonic() > deadline:
            break
    # This rank came too late, or another had its number. A list that was over and has it is an earlier attempt's.
    if hosts and not (was_over and rank in hosts):
        return session, hosts
    raise JoinError({rank: host_name()}, {0}, size, seconds, *clues)


def _sign_in(store: Any, session: str, rank: int) -> bool:
    """False if this rank has done so before."""
    if store.add(f"{session}/signed/{rank}", 1) > 1:
        store.set(f"{session}/twice", str(rank))
        return False
    store.set(f"{session}/host/{rank}", host_name())
    store.add(f"{session}/present", 1)
    return True


def _clues(store: Any, session: str, size: int) -> Iterator[str]:
    """Signs that a rank which seems absent did come, with variables that contradict the others'."""
    if store.check([f"{session}/twice"]):
        yield f"more than one process came with RANK={store.get(f'{session}/twice').decode()}"
    for rank in range(min(size, _RANKS_SEARCHED)):
        if store.check([key := f"rankproof/size/{rank}"]) and (theirs := int(store.get(key))) != size:
            yield f"rank {rank} came with WORLD_SIZE={theirs}, and not {size}"
            return


def _agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@contextmanager
def _without_torchs_warnings() -> Iterator[None]:
    """When its store has gone, torch prints C++ frames to descriptor 2 before it raises. No setting stops that."""
    with _MUTING, open(os.dup(2), "wb") as kept, open(os.devnull, "wb") as nothing:
        os.dup2(nothing.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def _why_unreachable(address: str, port: int, seconds: float) -> str | None:
    reason = None
    for left in _polls(seconds):
        try:
            with socket.create_connection((address, port), max(left, _LONGEST_PAUSE)):
                return None
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or str(error)
    return reason


def _polls(seconds: float) -> Iterator[float]:
    """Yields the time left, at once and then less and less often, until there is none."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    yield seconds
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        yield deadline - time.monotonic()


def without_prefix(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def own_connection(store: Any) -> Any:
    """The same store with no prefix, by a client of its own.

    A client serves one request at a time, and NCCL waits in the group's client for a peer's id. A rank that shared that
    client could not answer a roll call, and would be taken for the one that is lost.
    """
    if isinstance(store := without_prefix(store), dist.TCPStore):
        return dist.TCPStore(store.host, store.port, timeout=store.timeout, wait_for_workers=False)
    return store


class StoreMailbox:
    """Messages as keys in a store, which should be an `own_connection`."""

    def __init__(self, store: Any, session: str, rank: int) -> None:
        self._store, self._session, self._rank = store, session, rank

    def put(self, to: int, topic: str, message: bytes) -> None:
        self._store.set(f"{self._session}/to/{to}/{topic}", message)

    def take(self, topic: str) -> bytes | None:
        key = f"{self._session}/to/{self._rank}/{topic}"
        if not self._store.check([key]):
            return None
        message = bytes(self._store.get(key))
        self._store.delete_key(key)
        return message
