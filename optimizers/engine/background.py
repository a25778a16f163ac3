"""Do the stages' refreshes while the next forward pass runs. They touch state only, never weights."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

REFRESH_THREAD = "refresh"


class Background:
    """A thread and, on a GPU, a stream: a refresh can then wait for the device without holding up the training loop."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1, REFRESH_THREAD)
        self.pending: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        self.work = work  # kept until the next start, so that the tensors that it holds outlive its kernels
        self.pending = self.thread.submit(self.run, work)

    @torch.no_grad()
    def run(self, work: Callable[[], None]) -> None:
        if self.stream is not None:
            torch.cuda.set_device(self.stream.device)  # both for this thread only
            torch.cuda.set_stream(self.stream)
        work()

    def wait(self) -> None:
        """The host waits until the refresh has been launched, and the current stream until it has run."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()
            if self.stream is not None:
                torch.cuda.current_stream().wait_stream(self.stream)
