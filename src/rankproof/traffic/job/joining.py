"""Tells every rank's guard where the others listen. After this the guards need nothing of the job's own."""

import ipaddress
import secrets
import socket
import time
from dataclasses import dataclass

from rankproof.comm.exchange import TreeExchange
from rankproof.comm.hub import Address, listen_on, open_hub
from rankproof.comm.mailbox import Mailbox
from rankproof.comm.network import TOKEN_BYTES, PeerNetwork, address_toward
from rankproof.errors import RankproofError
from rankproof.jobs.environment import LOOPBACK
from rankproof.jobs.joining import host_name
from rankproof.model.hosts import Hosts
from rankproof.traffic.job.messages import GuardChannel
from rankproof.units import spell_seconds

SECONDS_TO_JOIN = 120.0
_BACKLOG = 1024


@dataclass(frozen=True)
class _Routes:
    machines: set[str]
    outward: set[str]
    """The address of some rank that is not on loopback, if any is."""

    def merge(self, other: "_Routes") -> "_Routes":
        machines, outward = sorted(self.machines | other.machines), sorted(self.outward | other.outward)
        return _Routes(set(machines[:2]), set(outward[:1]))


@dataclass(frozen=True)
class _Directory:
    entries: dict[int, tuple[Address, str]]
    token: str

    def merge(self, other: "_Directory") -> "_Directory":
        return _Directory(self.entries | other.entries, self.token)


def open_channel(mailbox: Mailbox, rank: int, size: int, meeting_host: str | None) -> GuardChannel:
    """Listen on the interface that leads to the host where the job met: on loopback, if it is all on this machine."""
    deadline = time.monotonic() + SECONDS_TO_JOIN

    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise RankproofError(f"the ranks' guards did not find each other within {spell_seconds(SECONDS_TO_JOIN)}")

    exchange = TreeExchange(mailbox, rank, size, check_deadline)
    own = address_toward(meeting_host) if meeting_host else LOOPBACK
    is_loopback = ipaddress.ip_address(own).is_loopback
    routes = exchange.combine(_Routes({socket.gethostname()}, set() if is_loopback else {own}), _Routes.merge)
    if is_loopback and routes.outward:
        own = address_toward(*routes.outward)  # Many hosts resolve their own name to loopback.
    elif is_loopback and len(routes.machines) > 1:
        own = address_toward(socket.gethostname())  # They met in a file.
    listener = listen_on((own, 0), _BACKLOG)
    entry = ((own, listener.getsockname()[1]), host_name())
    directory = exchange.combine(_Directory({rank: entry}, secrets.token_hex(TOKEN_BYTES)), _Directory.merge)
    addresses, names = zip(*(directory.entries[member] for member in range(size)), strict=True)
    return GuardChannel(rank, Hosts(names), PeerNetwork(listener, addresses, bytes.fromhex(directory.token)))


def open_channel_at(address: Address, rank: int, size: int) -> GuardChannel:
    """For a framework with no store: meet at the address where its ranks did, which it has since let go."""
    deadline = time.monotonic() + SECONDS_TO_JOIN
    while (hub := open_hub(address, rank, size)) is None:
        if time.monotonic() > deadline:
            raise RankproofError(f"not every rank has a guard that can reach rank 0, at {address[0]}:{address[1]}")
        time.sleep(0.1)
    try:
        return open_channel(hub, rank, size, address[0])
    finally:
        hub.close()
