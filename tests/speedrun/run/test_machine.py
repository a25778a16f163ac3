"""What fits a GPU, and the trial of attention. On a CPU the math back end stands in for cuDNN."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import on_ranks, weights_of
from supervised_runs import finish
from torch.testing import assert_close

from benchmarks.contenders import Ours, batches_of, made_up_config
from optimizers import RECIPE_NAMES, Group, Stage
from speedrun.run import machine
from speedrun.run.machine import LOG_BYTES, checkpoint_bytes, fitted_to_gpus
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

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
    machine.CUDNN, machine.BACKEND_NAMES["MATH"], found = "MATH", "stand-in", {}
    for name, faulty in FAULTS.items():
        fault = name if dist.get_rank() == 1 else "none"
        ours = Ours(config := made_up_config("muon", "toy", "cpu", compiled=False, bf16=True), CPU)

        def attend(*parts, faulty=faulty if fault != "none" else REAL, **options):
            return (REAL if torch.backends.cuda.flash_sdp_enabled() else faulty)(*parts, **options)

        F.scaled_dot_product_attention = attend
        machine.attention_on_offer = lambda *_, fault=fault: (fault != "is not on offer", machine.FLASH)
        before = weights_of(ours.model), torch.get_rng_state()
        said = machine.choose_attention(ours.model, ours.optimizer, config, CPU)
        assert_close((weights_of(ours.model), torch.get_rng_state()), before, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in ours.model.parameters())
        ours.backpropagate(next(batches_of(config, CPU)))  # the ranks' collectives are still in step
        ours.update()
        ours.finish()
        found[name] = said, {block.attn.backend for block in ours.model.blocks}, bool(ours.optimizer.finite)
    return found


def test_all_ranks_fall_back_together_if_one_finds_a_fault(tmp_path):
    wanted = dict.fromkeys(FAULTS, ("FlashAttention, since cuDNN failed its trial", {machine.FLASH}, True))
    wanted |= {"none": ("stand-in", {"MATH"}, True), "is not on offer": ("FlashAttention", {machine.FLASH}, True)}
    assert on_ranks(2, choose_with_each_fault_on_the_last_rank, tmp_path) == [wanted, wanted]


def test_the_trial_compiles_the_graphs_that_training_and_validation_use(graphs):
    ours = Ours(config := made_up_config("muon", "toy", "cpu", compiled=True), CPU)
    assert machine.trial_fault(ours.model, "MATH", machine.FLASH, config, CPU) == "" and len(graphs) == 2
    x = torch.randn(config.micro_batch, config.seq_len, config.model_dim)
    with torch.no_grad():
        ours.model.blocks[1](x)
    ours.model.blocks[1](x.requires_grad_())
    assert len(graphs) == 2
    machine.use_attention(ours.model, machine.FLASH)
    ours.model.blocks[1](x)
    assert len(graphs) == 3 and "FLASH_ATTENTION" in graphs[-1].code  # so no cache can give the other one's graph


@pytest.mark.parametrize(("gigabytes", "wanted"), [(85, [64, 64]), (42, [64, 32]), (25, [16, 8]), (8, [1, 1])])
def test_a_smaller_gpu_gets_a_smaller_micro_batch(gigabytes, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    sizes = [type("GPU", (), {"total_memory": size * 1e9}) for size in (85, gigabytes)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", sizes.__getitem__)
    configs = (config_elsewhere(trainer_parser("").parse_args(["--recipe", name])) for name in ("muon", "soap-muon"))
    assert [fitted_to_gpus(config).micro_batch for config in configs] == wanted


def tensor_bytes(weights, optimizer):
    return sum(tensor.nbytes for part in (weights, *optimizer["state"].values()) for tensor in part.values())


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_a_checkpoints_size_counts_every_weight_and_all_state(recipe, bf16):
    ours = Ours(config := made_up_config(recipe, "toy", "cpu", compiled=False, bf16=bf16), CPU)
    assert checkpoint_bytes(config) - LOG_BYTES == tensor_bytes(ours.model.state_dict(), ours.optimizer.state_dict())


def test_a_saved_checkpoint_has_the_size_that_was_foreseen(home):
    finish(home, "--recipe=toner", "--steps=4", "--checkpoint-dir=saved", ranks=1)
    saved = torch.load(path := max(home.glob("saved/step-*.pt")))
    sizes = {name: saved["run"]["identity"][name] for name in ("vocab_size", "num_layers", "model_dim")}
    wanted = checkpoint_bytes(made_up_config("toner", "toy", "cpu", compiled=False, **sizes))
    assert wanted - LOG_BYTES == tensor_bytes(saved["model"], saved["optimizer"]) < path.stat().st_size < wanted


class ReadsItsWeight(Stage):
    def init_state(self, weight):
        return {"size": torch.full_like(weight, weight.norm().item())}


def test_state_that_cannot_be_outlined_is_guessed_and_other_faults_are_left_to_the_checks():
    config = made_up_config("muon", "toy", "cpu", compiled=False)
    recipe = replace(config.recipe, groups={"embed.weight": Group([ReadsItsWeight()], lr=1)})
    assert machine.state_bytes(replace(config, recipe=recipe)) == machine.GUESSED_COPIES * 4 * 64 * 32
