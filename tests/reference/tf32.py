"""A GPU's TF32 products on a CPU: where TF32 is allowed, the factors keep 10 bits of their fractions."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Tf32(TorchDispatchMode):
    """`rounding` is "nearest" or "down", since kernels differ in that. With None, products stay in float32."""

    def __init__(self, rounding):
        super().__init__()
        self.rounding = rounding

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        is_product = function.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm")
        if self.rounding and is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            half = 0x1000 * (self.rounding == "nearest")
            cut = [((x.view(torch.int32) + half) & -0x2000).view(torch.float32) for x in arguments[-2:]]
            arguments = (*arguments[:-2], *cut)
        return function(*arguments, **(named or {}))
