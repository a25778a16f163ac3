"""Join the other ranks, and move small things between the device and the host without a stall."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from speedrun.refusal import Refusal


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def process_group(device_type: str) -> Iterator[torch.device]:
    """This rank's device. Under torchrun there is a process group even for one rank."""
    device = torch.device("cpu")
    if device_type == "cuda":
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ranks > gpus:
            raise Refusal(f"{ranks} ranks on this machine need {ranks} GPUs, and there are {gpus}.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    launched = "RANK" in os.environ
    if launched and device_type == "cuda":
        dist.init_process_group("nccl", device_id=device)
    elif launched:
        dist.init_process_group("gloo")
    try:
        yield device
    except torch.OutOfMemoryError:
        raise Refusal(f"{device} ran out of memory. Give a smaller --micro-batch; the mathematics stays.") from None
    # Not after a failure: the other ranks may be inside a collective, and this would wait for them.
    if launched:
        dist.destroy_process_group()


def send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class LateRead:
    """A small tensor on its way to the host. Read a step later, it has arrived and the GPU never idles."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def tolist(self) -> list[float]:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.copy.tolist()
