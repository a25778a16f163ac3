"""The part that times single calls, each beside its price in the null GPU's cost model."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.null_gpu.cost import price
from benchmarks.report.setting import Bench
from optimizers.matrices import tf32_allowed

ROUNDS, ROUND_S = 3, 0.05
DTYPES = {"bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32, "fp64": torch.float64}
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


class Sample(NamedTuple):
    """A call, and the line that it leaves in a trace of the null GPU."""

    kind: str
    name: str
    numbers: list[float]
    call: Callable[[], object]


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    """The median of some rounds, in each of which the calls follow each other with no wait."""

    def mean_of(count: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    call()
    count = max(1, int(ROUND_S / mean_of(1)))
    return statistics.median(mean_of(count) for _ in range(ROUNDS))


def products(width: int, tokens: int, vocabulary: int) -> Iterator[Sample]:
    """Three of the model, and those of an optimizer on a stack of three matrices."""
    of_model = [(1, tokens, 4 * width, width), (1, width, 4 * width, tokens), (1, tokens // 4, vocabulary, width)]
    of_optimizer = [(3, width, width, width), (3, 4 * width, width, width), (1, 4 * width, 4 * width, 4 * width)]
    for name, dtype in DTYPES.items():
        for count, m, n, k in of_model + of_optimizer if name == "bf16" else of_optimizer:
            x, y = torch.randn(count, m, k, dtype=dtype), torch.randn(count, n, k, dtype=dtype)
            multiply = tf32_allowed()(torch.bmm) if name == "tf32" else torch.bmm
            yield Sample("product", name, [count, m, n, k], partial(multiply, x, y.mT))


def solvers(width: int) -> Iterator[Sample]:
    for count, side in ((1, width), (6, width), (1, 4 * width)):
        z, sizes = torch.randn(count, side, side), [float(count), side, side]
        square = z @ z.mT / side + torch.eye(side)
        if count == 1:  # torch takes these one matrix at a time
            yield Sample("solver", "geqrf", sizes, partial(torch.geqrf, z))
            yield Sample("solver", "orgqr", sizes, partial(torch.linalg.householder_product, *torch.geqrf(z)))
        yield Sample("solver", "syevd", sizes, partial(torch.linalg.eigh, square))
        yield Sample("solver", "potrf", sizes, partial(torch.linalg.cholesky_ex, square))
        factor = torch.linalg.cholesky(square)
        yield Sample("solver", "trsm", sizes, partial(torch.linalg.solve_triangular, factor, z, upper=False))


def attend_and_backpropagate(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> None:
    with sdpa_kernel(backend):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.autograd.grad(mixed, (q, k, v), mixed)


def attentions(sequences: int, length: int, heads: int, head_dim: int) -> Iterator[Sample]:
    """Both passes: two causal products forward, and five backward."""
    shape, flops = (sequences, length, heads, head_dim), 7 * sequences * heads * length**2 * head_dim
    qkv = [torch.randn(shape, dtype=torch.bfloat16).transpose(1, 2).requires_grad_() for _ in range(3)]
    for name, backend in BACKENDS.items():
        yield Sample("attention", name, [flops, 0], partial(attend_and_backpropagate, backend, *qkv))


def check_prices(bench: Bench) -> Iterator[str]:
    config = bench.config()
    width, length, sequences = config.model_dim, config.seq_len, config.micro_batch
    with bench.device:
        large, small = torch.randn(sequences * length, 4 * width), torch.randn(1)
        samples = [Sample("copy", "", [2 * x.nbytes], partial(torch.neg, x, out=x)) for x in (large, small)]
        samples += [*products(width, sequences * length, config.vocab_size), *solvers(width)]
        if bench.device.type == "cuda":
            samples += attentions(sequences, length, width // config.head_dim, config.head_dim)
    for kind, name, numbers, call in samples:
        label = " ".join(filter(None, [kind, name, "×".join(f"{number:.0f}" for number in numbers if number)]))
        measured, estimated = 1e3 * seconds_of(call, bench.device), 1e3 * price(kind, name, numbers, ranks=1)[1]
        bench.figures[label] = {"ms": measured, "estimated_ms": estimated}
        yield f"{label:<36} {measured:8.3f} ms; the cost model gives an H100 {estimated:8.3f}"
