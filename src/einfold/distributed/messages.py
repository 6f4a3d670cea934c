"""Transports that send and receive, and the one for CPUs, which is the process group's Gloo."""

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from .link import Link
from .route import Route, Transfer
from .streams import Streams

_FIRST_TAG = 0xE1F0  # clear of the small tags that a program gives its own messages


class Message(NamedTuple):
    tile: torch.Tensor  # dense, with its axes in any order
    peer: int


class Pending(Protocol):
    def wait(self) -> object:
        """Later steps follow it."""


class MessageLink(Link):
    # A step needs the neighbour's last result, so whole tiles would leave nothing to multiply while they travel.
    pieces = 2

    def __init__(self, rank: int, streams: Streams) -> None:
        super().__init__(rank, streams)
        self._in_flight: dict[int, Sequence[Pending]] = {}

    def send(self, transfer: Transfer, shard: torch.Tensor) -> None:
        incoming = Message(self._view(transfer.incoming, self._rank), transfer.source)
        self._in_flight[transfer.number] = self._exchange(
            Message(shard, transfer.destination), incoming, transfer.number
        )

    def outbox(self, transfer: Transfer) -> torch.Tensor:
        return self._view(transfer.staging, self._rank)

    def post(self, transfer: Transfer, outbox: torch.Tensor) -> None:
        self.streams.fork()
        self.send(transfer, outbox)

    def receive(self, transfer: Transfer) -> torch.Tensor:
        for pending in self._in_flight.pop(transfer.number):
            pending.wait()
        return self._view(transfer.incoming, self._rank)

    @abstractmethod
    def _exchange(self, outgoing: Message, incoming: Message, number: int) -> Sequence[Pending]:
        """Start both. An empty tile does not travel."""

    def _arena_size(self, route: Route) -> int:
        return route.layout.total if route.kind.schedule.gathers else route.size_with_staging

    def _allocate(self, size: int) -> dict[int, torch.Tensor]:
        return {self._rank: torch.empty(size, dtype=torch.uint8, device=self.streams.device)}


class GlooLink(MessageLink):
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), Streams(device))
        self._group = weakref.ref(group)

    def _exchange(self, outgoing: Message, incoming: Message, number: int) -> Sequence[Pending]:
        operations = [
            dist.P2POp(operation, _as_bytes(tile), group=self._group(), tag=_FIRST_TAG + number, group_peer=peer)
            for operation, (tile, peer) in ((dist.isend, outgoing), (dist.irecv, incoming))
            if tile.numel()
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def _begin(self, route: Route, token: int) -> None:
        """The team has compared the ranks' calls already."""

    def _end(self) -> None:
        self._in_flight.clear()  # of a call that failed


def _as_bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
