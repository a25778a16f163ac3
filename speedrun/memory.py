"""Estimate what a run holds, to choose its micro-batch. The factors are counted from the code, not measured."""

from dataclasses import replace

import torch

from speedrun.cross_entropy import GPU_CHUNK
from speedrun.plan import Plan

USABLE_SHARE, CONTEXT_BYTES = 0.9, 1e9


def weight_bytes(plan: Plan) -> int:
    return 4 * plan.model_dim * (12 * plan.num_layers * plan.model_dim + 2 * plan.vocab_size)


def checkpoint_bytes(plan: Plan, refreshes: bool) -> int:
    """At most. A recipe that refreshes has SOAP's Gram matrices and bases, and perhaps more of their size."""
    return weight_bytes(plan) * (18 if refreshes else 4)


def gpu_bytes(plan: Plan, micro_batch: int) -> float:
    """For one rank that holds all the state."""
    tokens, size = micro_batch * plan.seq_len, 2 if plan.bf16 else 4
    kept_widths, logit_bytes = (20, 2 * size) if plan.compiled else (45, 16)
    activations = tokens * plan.num_layers * plan.model_dim * kept_widths * size
    logits = min(tokens * plan.vocab_size, GPU_CHUNK) * logit_bytes
    return CONTEXT_BYTES + checkpoint_bytes(plan, plan.recipe.refreshes) + 4 * weight_bytes(plan) + activations + logits


def fitted_to_gpus(plan: Plan) -> Plan:
    """The micro-batch is halved until it fits the smallest GPU. That changes only rounding."""
    if plan.device != "cuda":
        return plan
    memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    micro_batch = plan.micro_batch
    while micro_batch > 1 and gpu_bytes(plan, micro_batch) > USABLE_SHARE * memory:
        micro_batch //= 2
    return replace(plan, micro_batch=micro_batch)
