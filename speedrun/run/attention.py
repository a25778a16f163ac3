"""Choose the back end of attention on GPUs. cuDNN's is the fastest on an H100, but some versions fail on this model."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend

from optimizers.engine.collectives import rank, sum_over_ranks, world_size
from speedrun.run.config import Config

CUDNN, FLASH, EFFICIENT = "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"
BACKEND_NAMES = {CUDNN: "cuDNN", FLASH: "FlashAttention", EFFICIENT: "memory-efficient"}
ATTENTION_TOLERANCE = 0.05  # relative; rounding to bf16 explains up to about 0.015


def use_attention(model: Any, backend: str) -> None:
    """The back end goes into a block's graph. The compiler and its cache do not notice a change of torch's flags."""
    for block in model.blocks:
        block.attn.backend = backend


def block_results(model: Any, config: Config, device: torch.device) -> list[Tensor]:
    """A block's outputs and gradients at the run's shapes, with random matrices: zeros would hide attention."""
    block, generator = model.blocks[0], torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    weights: dict[str, Tensor] = {
        name: nn.Parameter(draw(*p.shape) / p.size(1) ** 0.5 if p.ndim == 2 else p.detach())
        for name, p in block.named_parameters()
    }
    sequences = min(config.micro_batch, config.batch_sequences // world_size())
    x = (0.02 * draw(sequences, config.seq_len, config.model_dim)).type_as(model.embed.weight)
    with torch.no_grad():  # validation has a graph of its own
        validated = torch.func.functional_call(block, weights, x)
    x.requires_grad_()
    trained = torch.func.functional_call(block, weights, x)
    trained.backward(draw(*x.shape).type_as(trained))
    return [validated, trained.detach(), *(p.grad for p in weights.values() if p.grad is not None and p.ndim == 2)]


def asked_for(cudnn: bool | None, device: str, bf16: bool) -> str:
    """The back end of a script that runs by itself. It is empty if torch is to choose."""
    if cudnn is None or device != "cuda":
        return ""
    return (CUDNN if cudnn else FLASH) if bf16 else EFFICIENT


def trial_fault(model: Any, backend: str, reference: str, config: Config, device: torch.device) -> str:
    """What goes wrong with `backend` in the graphs that the run will use, if anything. It issues no collective."""
    use_attention(model, reference)
    with torch.compiler.set_stance("force_eager"):
        wanted = block_results(model, config, device)
    use_attention(model, backend)
    try:
        found = block_results(model, config, device)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(found, wanted, strict=True)]
    worst = torch.stack(errors).max()
    return "" if worst < ATTENTION_TOLERANCE else f"it differs from {BACKEND_NAMES[reference]} by {worst:.2g}"


def attention_on_offer(config: Config, device: torch.device) -> tuple[bool, str]:
    """Whether to try cuDNN, and the back end to take otherwise. That is never the slow math back end."""
    dtype = torch.bfloat16 if config.bf16 else torch.float32
    q = torch.empty(1, 1, config.seq_len, config.head_dim, dtype=dtype, device=device, requires_grad=True)
    problem = SDPAParams(q, q, q, None, 0.0, True, False)
    is_wanted = config.attention == CUDNN
    if not config.attention:
        is_wanted = torch._fused_sdp_choice(q, q, q, is_causal=True) == SDPBackend.CUDNN_ATTENTION.value
    return is_wanted and can_use_cudnn_attention(problem), FLASH if can_use_flash_attention(problem) else EFFICIENT


def choose_attention(model: nn.Module, config: Config, device: torch.device) -> str:
    """Take cuDNN only if it passes its trial on every rank. The result names the choice, for the log."""
    tries_cudnn, fallback = attention_on_offer(config, device)
    fault = trial_fault(model, CUDNN, fallback, config, device) if tries_cudnn else ""
    if fault:
        print(f"cuDNN's attention failed its trial on rank {rank()}: {fault}", file=sys.stderr, flush=True)
    votes = sum_over_ranks(torch.tensor([bool(fault), not tries_cudnn], dtype=torch.float32, device=device))
    has_failed, is_untried = bool(fault or votes[0].any()), bool(not tries_cudnn or votes[1].any())
    backend = fallback if has_failed or is_untried else CUDNN
    use_attention(model, backend)
    return BACKEND_NAMES[backend] + (", since cuDNN failed its trial" if has_failed else "")
