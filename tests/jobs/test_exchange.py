"""Passing results between ranks, with threads for ranks."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.evidence import BatchResult
from rankproof.comm import hub
from rankproof.comm.exchange import TreeExchange
from rankproof.comm.framing import ExchangeError, unwrap, wrap
from rankproof.comm.mailbox import AsyncMailbox, FolderMailbox
from rankproof.jobs.environment import free_ports


def on_threads(size, work):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, range(size)))


@given(st.binary(min_size=3, max_size=200), st.data())
def test_a_message_survives_a_different_bad_byte_in_every_copy(body, data):
    message, length = bytearray(wrap(body)), len(body) + 4
    for copy, at in enumerate(data.draw(st.lists(st.integers(0, length - 1), min_size=3, max_size=3, unique=True))):
        message[copy * length + at] ^= 0x55
    assert unwrap(bytes(message)) == body


@pytest.mark.parametrize("message", [b"", bytes(60), b"\xa5" * 60, wrap(b"hello")[:-3]])
def test_a_ruined_message_is_never_taken_for_a_good_one(message):
    with pytest.raises(ExchangeError):
        unwrap(message)


def test_rank_0_receives_no_more_from_80_passing_ranks_than_from_9(tmp_path):
    def received(size):
        def rank_of(rank):
            exchange = TreeExchange(FolderMailbox(tmp_path, rank), rank, size)
            assert exchange.combine(BatchResult(500, checked=100), BatchResult.merge).checked == 100 * size
            return exchange.bytes_received

        return on_threads(size, rank_of)[0]

    assert received(80) < 1.05 * received(9)


def test_the_hub_carries_an_exchange_between_ranks_that_only_reach_rank_0():
    address = ("127.0.0.1", free_ports(1)[0])

    def rank_of(rank):
        mailbox = hub.open_hub(address, rank, 12)
        return mailbox, TreeExchange(mailbox, rank, 12).combine(BatchResult(1, checked=rank), BatchResult.merge).checked

    mailboxes, totals = zip(*on_threads(12, rank_of), strict=True)
    for mailbox in mailboxes:
        mailbox.close()
    assert set(totals) == {66}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_no_rank_uses_the_hub_unless_all_reach_it(monkeypatch):
    monkeypatch.setattr(hub, "_SECONDS_TO_GATHER", 0.5)
    address = ("127.0.0.1", free_ports(1)[0])
    assert on_threads(2, lambda rank: hub.open_hub(address, rank, 3)) == [None, None]


def test_a_side_channel_that_hangs_does_not_hold_up_its_user():
    freed = threading.Event()

    class Stuck:
        def take(self, topic):
            return freed.wait(60) and wrap(b"late")

    courier = AsyncMailbox(Stuck())
    assert courier.fetch(["call"]) == {}
    freed.set()
    courier.close(60)
    assert courier.fetch(["call"]) == {"call": b"late"}
