"""Do the stages' refreshes while the next forward pass runs. They touch state only, never weights."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch


class Background:
    """A thread and, on a GPU, a stream: a refresh can then wait for the device without holding up the training loop."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        self.pending = self.thread.submit(self.run, work)

    @torch.no_grad()
    def run(self, work: Callable[[], None]) -> None:
        if self.stream is None:
            work()
            return
        torch.cuda.set_device(self.stream.device)
        with torch.cuda.stream(self.stream):
            work()
        self.stream.synchronize()  # so the tensors that `work` holds outlive its kernels

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()
