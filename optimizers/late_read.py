"""Read a result from the device without a stall."""

import torch
from torch import Tensor


class LateRead:
    """A small tensor on its way to the host. Read a step later, it has arrived and the GPU never idles."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.copy = tensor.device, tensor.to("cpu", non_blocking=True)
        if self.device.type == "cuda":
            self.arrived = torch.cuda.current_stream().record_event()

    def tolist(self) -> list[float]:
        if self.device.type == "cuda":
            self.arrived.synchronize()
        return self.copy.tolist()
