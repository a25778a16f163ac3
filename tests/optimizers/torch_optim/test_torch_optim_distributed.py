"""The classes under DDP and FSDP2, in real processes."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import CLASSES, on_ranks, toy_batch, toy_model, train_steps, weights_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from optimizers import (
    Muon,
    Nesterov,
    NorMuon,
    Spectral,
    StageOptimizer,
    TailAverage,
    Toner,
    TrackedBases,
    TwoSidedPower,
    Unrotate,
)
from optimizers.torch_optim.distributed import full_tensor

STAGES = [
    Nesterov(),
    TrackedBases(0.9),
    TwoSidedPower(0.25),
    Unrotate(),
    Spectral(),
    NorMuon(),
    TailAverage(0.5, blend=0.5),
]
KINDS = CLASSES | {"toner": partial(Toner, period=2), "stages": partial(StageOptimizer, stages=STAGES)}
# Those that are trained, and those that are also resumed, by the number of ranks.
NAMES = {2: ("muon", "contra-soft", "newton", "stages"), 3: ("muon", "ht-svd", "newton", "toner", "stages")}
RESUMED = {2: ("newton",), 3: ("toner", "stages")}
# An odd weight, with fewer rows than there are ranks; and one whose fused matrices straddle the shards.
ROUTES = {"odd": "muon", "blocks.0.mlp.fc.weight": {"split": (24, 8)}, "*.k.bias": {"lr": 0.0}}


def build(name, how):
    model = toy_model(dtype=torch.float64)
    model.odd = nn.Parameter(torch.arange(16.0).double()[None])
    model.norm2.register_forward_hook(lambda _, args, out: out + 0.01 * model.odd)
    wrapped = nn.parallel.DistributedDataParallel(model) if how == "ddp" else model
    if how in ("fsdp", "columns"):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        columns = how == "columns" and dist.get_world_size() == 2
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh, shard_placement_fn=lambda p: Shard(1) if columns and p.ndim == 2 else None)
    return model, wrapped, KINDS[name](wrapped, lr=0.02, routes=ROUTES)


def trained(model, wrapped, optimizer, steps):
    train_steps(wrapped, optimizer, steps, *(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ())
    with getattr(optimizer, "evaluation", nullcontext)(), torch.no_grad():
        weights = {name: full_tensor(parameter).detach().clone() for name, parameter in model.named_parameters()}
        if isinstance(optimizer, StageOptimizer):
            model(*toy_batch(0))  # which leaves FSDP2's root unsharded
    return weights


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def resumed(name, how, folder):
    model, wrapped, optimizer = build(name, how)
    saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    return trained(model, wrapped, optimizer, range(3, 6))


def awkward(how):
    """The last rank gets a NaN, and then lacks a gradient."""
    model, wrapped, optimizer = build("newton", how)
    last, weight = dist.get_rank() == dist.get_world_size() - 1, model.blocks[0].attn.q.weight
    before = trained(model, wrapped, optimizer, [0])
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always")
        for spoilt in (torch.nan, None):
            optimizer.zero_grad()
            wrapped(*toy_batch(1)).backward()
            weight.grad = weight.grad if not last else spoilt and weight.grad * spoilt
            optimizer.step()
            moved = {
                key for key, value in trained(model, wrapped, optimizer, []).items() if not value.equal(before[key])
            }
            assert moved == (
                set() if spoilt else before.keys() - {"blocks.0.attn.q.weight"} - {k for k in before if ".k.b" in k}
            )
    return sum("NewtonMuon" in str(report.message) for report in reports)


def not_replicas():
    torch.manual_seed(dist.get_rank())
    own = nn.Linear(4, 4, bias=False)
    twin = copy.deepcopy(own)
    own.weight.grad = twin.weight.grad = torch.randn(4, 4)
    Muon(own).step()
    Muon(twin, process_group=False).step()
    assert own.weight.equal(twin.weight)
    nn.init.ones_(own.weight)
    own.weight.grad.fill_(1 + dist.get_rank())
    with pytest.raises(RuntimeError, match="different gradients of weight"):
        Muon(own).step()
    for names, given in ((("tp",), nn.Module.named_parameters), (None, lambda model: model)):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=names)
        with pytest.raises(ValueError, match=r"weight is placed .* tensor parallelism"):
            Muon(given(parallelize_module(nn.Linear(6, 6, bias=False), mesh, ColwiseParallel())))


def under_zero_and_fsdp1():
    """With one weight, a rank owns none. With several equal ones, the ranks' shards look like replicas."""
    for count in (1, dist.get_world_size()):
        ours, plain = ([nn.Parameter(torch.ones(4, 6)) for _ in range(count)] for _ in range(2))
        optimizers = ZeroRedundancyOptimizer(ours, Muon, lr=0.02, adamw_lr=0.01), Muon(plain, 0.02, process_group=False)
        for at, pair in enumerate(zip(ours, plain, strict=True)):
            pair[0].grad = pair[1].grad = torch.eye(4, 6).roll(at, 1)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(ours, plain)
    for keeps in (False, True):
        flat = FullyShardedDataParallel(nn.Linear(6, 6), device_id=torch.device("cpu"), use_orig_params=keeps)
        for given in (flat, flat.parameters()):
            with pytest.raises(ValueError, match="FSDP1"):
                Muon(given)


def work_of(how):
    model, wrapped, optimizer = build("muon", how)
    wrapped(*toy_batch(0)).backward()
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    if dist.is_initialized() and dist.get_rank() == 0:
        assert len(optimizer.state_dict()["state"]) == len(weights_of(model))  # with no other rank's help
    return counter.get_total_flops()


def rank_job(folder):
    ranks = dist.get_world_size()
    found = {(name, how): trained(*build(name, how), range(6)) for name in NAMES[ranks] for how in ("ddp", "fsdp")}
    found["newton", "columns"] = trained(*build("newton", "columns"), range(6))
    for name, how in product(RESUMED[ranks], ("ddp", "fsdp")):
        found[name, f"resumed under {how}"] = resumed(name, how, folder / name)
    trained(*(run := build("newton", "fsdp")), range(3))
    save(run[0], run[2], folder / "sharded")
    not_replicas()
    under_zero_and_fsdp1()
    return {"weights": found, "reports": [awkward("ddp"), awkward("fsdp")], "work": [work_of("ddp"), work_of("fsdp")]}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_ddp_and_fsdp2_give_the_weights_of_one_process(ranks, tmp_path):
    wanted = {name: trained(*build(name, "alone"), range(6)) for name in NAMES[ranks]}
    for name in RESUMED[ranks]:
        trained(*(run := build(name, "alone")), range(3))
        save(run[0], run[2], tmp_path / name)
    results = on_ranks(ranks, rank_job, tmp_path)
    for result in results:
        for (name, how), weights in result["weights"].items():
            assert_close(weights, wanted[name], rtol=1e-4, atol=1e-5, msg=lambda text, how=how: f"{how}: {text}")
        assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
        assert result["reports"] == [2, 2]
    assert_close(resumed("newton", "alone", tmp_path / "sharded"), wanted["newton"], rtol=1e-4, atol=1e-5)
    for shares in zip(*(result["work"] for result in results), strict=True):
        assert sum(shares) == work_of("alone") and max(shares) < 1.2 * sum(shares) / ranks
