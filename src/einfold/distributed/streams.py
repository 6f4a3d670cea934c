"""The order of a call's work: steps on the caller's stream, and transfers on a stream of their own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_cuda: Any = torch.cuda  # which of its classes have annotations differs from one version of torch to the next
_HIGH_PRIORITY = -1


class Streams:
    """As it stands this serves a CPU, or a single rank, where work needs no ordering."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def call(self) -> AbstractContextManager[None]:
        """A call, with its transfers, follows the one before, whichever stream that was on."""
        return nullcontext()

    def aside(self) -> AbstractContextManager[None]:
        """Makes the transfers' stream the current one."""
        return nullcontext()

    def fork(self) -> None:
        """Later transfers follow the steps so far."""

    def join(self) -> None:
        """Later steps follow the transfers so far."""

    def drain(self) -> None:
        """The host waits for all calls so far."""


class CudaStreams(Streams):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.side, self._last_call = _cuda.Stream(device, priority=_HIGH_PRIORITY), _cuda.Event()

    @contextmanager
    def call(self) -> Iterator[None]:
        with _cuda.device(self.device):
            self._last_call.wait()
            self.fork()
            try:
                yield
            finally:
                self._last_call.record()

    def aside(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = _cuda.stream(self.side)
        return context

    def fork(self) -> None:
        self.side.wait_stream(_cuda.current_stream())

    def join(self) -> None:
        _cuda.current_stream().wait_stream(self.side)

    def drain(self) -> None:
        self._last_call.synchronize()
