"""Read a value from a GPU without leaving that GPU idle."""

from typing import Any

import torch
from torch import Tensor


class LateRead:
    """A small tensor on its way to the host. Read after more work is launched, it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self.copy = tensor.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def tolist(self) -> Any:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.copy.tolist()
