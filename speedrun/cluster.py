"""Join the other ranks, and move batches to the device without a stall."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def process_group(device_type: str, **meeting: Any) -> Iterator[torch.device]:
    """This rank's device. Under torchrun there is a process group even for one rank."""
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0))) if device_type == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        if device.type == "cuda":
            dist.init_process_group("nccl", device_id=device, **meeting)
        else:
            dist.init_process_group("gloo", **meeting)
    yield device
    if dist.is_initialized():  # not after a failure: the other ranks may be inside a collective
        dist.destroy_process_group()


def send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
