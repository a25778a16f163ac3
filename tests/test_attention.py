"""The trial of a back end of attention. On a CPU the math back end stands in for cuDNN."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import on_ranks, weights_of
from torch.testing import assert_close

from benchmarks.contenders import Ours, batches_of, made_up_config
from speedrun import attention

CPU = torch.device("cpu")
REAL = F.scaled_dot_product_attention


def cannot_plan(*_):
    raise RuntimeError("No execution plans support the graph.")


def with_gradient_hook(hook):
    def attend(q, k, v, **options):
        if k.requires_grad:
            k.register_hook(hook)
        return REAL(q, k, v, **options)

    return attend


FAULTS = {
    "none": REAL,
    "raises": lambda *_, **__: cannot_plan(),
    "raises in the backward pass": with_gradient_hook(cannot_plan),
    "has a wrong gradient": with_gradient_hook(lambda grad: 1.2 * grad),
    "gives NaN": lambda *parts, **options: REAL(*parts, **options) * torch.nan,
    "is wrong in validation": lambda q, k, v, **options: REAL(q, k, v, is_causal=q.requires_grad, scale=0.12),
    "is not on offer": REAL,
}


def choose_with_each_fault_on_the_last_rank(_):
    attention.CUDNN, attention.BACKEND_NAMES["MATH"], found = "MATH", "stand-in", {}
    for name, faulty in FAULTS.items():
        fault = name if dist.get_rank() == 1 else "none"
        ours = Ours(config := made_up_config("muon", "toy", "cpu", compiled=False, bf16=True), CPU)

        def attend(*parts, faulty=faulty if fault != "none" else REAL, **options):
            return (REAL if torch.backends.cuda.flash_sdp_enabled() else faulty)(*parts, **options)

        F.scaled_dot_product_attention = attend
        attention.attention_on_offer = lambda *_, fault=fault: (fault != "is not on offer", attention.FLASH)
        before = weights_of(ours.model), torch.get_rng_state()
        said = attention.choose_attention(ours.model, config, CPU)
        assert_close((weights_of(ours.model), torch.get_rng_state()), before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in ours.model.parameters())
        ours.backpropagate(next(batches_of(config, CPU)))  # the ranks' collectives are still in step
        ours.update()
        ours.finish()
        found[name] = said, {block.attn.backend for block in ours.model.blocks}, bool(ours.optimizer.finite)
    return found


def test_all_ranks_fall_back_together_if_one_finds_a_fault(tmp_path):
    wanted = dict.fromkeys(FAULTS, ("FlashAttention, since cuDNN failed its trial", {attention.FLASH}, True))
    wanted |= {"none": ("stand-in", {"MATH"}, True), "is not on offer": ("FlashAttention", {attention.FLASH}, True)}
    assert on_ranks(2, choose_with_each_fault_on_the_last_rank, tmp_path) == [wanted, wanted]


def test_the_trial_compiles_the_graphs_that_training_and_validation_use(graphs):
    ours = Ours(config := made_up_config("muon", "toy", "cpu", compiled=True), CPU)
    assert attention.trial_fault(ours.model, "MATH", attention.FLASH, config, CPU) == "" and len(graphs) == 2
    x = torch.randn(config.micro_batch, config.seq_len, config.model_dim)
    with torch.no_grad():
        ours.model.blocks[1](x)
    ours.model.blocks[1](x.requires_grad_())
    assert len(graphs) == 2
    attention.use_attention(ours.model, attention.FLASH)
    ours.model.blocks[1](x)
    assert len(graphs) == 3 and "FLASH_ATTENTION" in graphs[-1].code  # so no cache can give the other one's graph
