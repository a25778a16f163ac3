"""Measure the inputs of any model's linear layers. `optimizers.covariance` says why it is done in the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from optimizers.stages.covariance import InputTap, SumsInBackward, input_sums
from optimizers.torch_optim.sharing import is_distributed

# A block of the covariance is at most this wide: 64 MB, and as much for its inverse.
WIDEST_BLOCK = 4096


def usual_blocks(outputs: int, inputs: int, shapes: set[tuple[int, int]]) -> int:
    """An MLP's second layer has blocks of the model's width, as in the paper. Others are cut only if very wide."""
    fewest = inputs // outputs if (inputs, outputs) in shapes and inputs >= 4 * outputs and not inputs % outputs else 1
    return next(count for count in range(fewest, inputs + 1) if not inputs % count and inputs <= count * WIDEST_BLOCK)


class LastSums:
    """Layers that read one input are backpropagated one after the other, and only the first takes the sums."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.last: tuple[object, Tensor, tuple[Tensor, Tensor]] | None = None

    def of(self, inputs: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        key = (inputs.data_ptr(), inputs._version, inputs.shape, inputs.stride(), like.shape)
        if self.last is None or self.last[0] != key:
            with torch.autocast(inputs.device.type, enabled=False):
                self.last = (key, inputs.detach(), input_sums(inputs, like))  # held, so its address is not reused
        return self.last[2]


class SharedSums(torch.autograd.Function):
    """`SumsInBackward`, with a memory. A compiler finds repeated products by itself."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, products: Tensor, tokens: Tensor, memory: LastSums) -> Tensor:
        ctx.memory = memory
        return SumsInBackward.forward(ctx, inputs, products, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        products, tokens = ctx.memory.of(*ctx.saved_tensors)
        return grad, products, tokens, None


class LayerTap(InputTap):
    def __init__(self, parameter: Tensor, blocks: int, width: int, memory: LastSums) -> None:
        super().__init__(torch.empty((), dtype=parameter.dtype, device=parameter.device), blocks, width)
        self.parameter, self.memory = parameter, memory

    def hook_any_call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (torch.is_grad_enabled() and self.armed):
            return None
        inputs = args[0] if args else next(iter(kwargs.values()))
        dummies = (self.products.to(inputs.device), self.tokens.to(inputs.device))
        if torch.compiler.is_compiling():
            tapped = SumsInBackward.apply(inputs, *dummies)
        else:
            if not is_distributed(self.parameter) and self.parameter.grad is None:
                self.arm(True)  # the earlier passes were dropped, as after a GradScaler's overflow
            tapped = SharedSums.apply(inputs, *dummies, self.memory)
        return ((tapped, *args[1:]), kwargs) if args else (args, {**kwargs, next(iter(kwargs)): tapped})
