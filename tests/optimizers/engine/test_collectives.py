"""The engine on several ranks: real processes over gloo, and PyTorch's fake group for larger counts."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from helpers import distance, on_ranks, synthetic_step, toy_model, weights_of
from sample_stages import Lookahead, recipe_of
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders import Ours, baseline_for, batches_of, made_up_config
from benchmarks.counts import made, pretended
from benchmarks.report.accuracy import stir
from optimizers import build_optimizer
from optimizers.engine import collectives
from optimizers.engine.collectives import rank, world_size
from train_gpt import build_model

CPU = torch.device("cpu")


def trained_weights(make, recipe, **changes):
    config = made_up_config(recipe, "toy", "cpu", False, batch_sequences=12, micro_batch=2, num_layers=3, **changes)
    contender, started = make(config, CPU), []
    stir(contender.model)
    for batch, _ in zip(batches_of(config, CPU), range(3), strict=False):
        contender.backpropagate(batch)
        started += [bucket.holds == "grads" for bucket in getattr(contender.optimizer, "buckets", ())]
        contender.update()
    contender.finish()
    return weights_of(contender.model), started


def overlapped_and_plain(_):
    collectives.BUCKET_BYTES = 20_000
    return [trained_weights(make, "muon") for make in (Ours, baseline_for)]


def test_on_three_ranks_overlapped_steps_and_the_baseline_give_the_weights_of_one_process(tmp_path):
    wanted, results = trained_weights(baseline_for, "muon")[0], on_ranks(3, overlapped_and_plain, tmp_path)
    for (ours, started), (plain, _) in results:
        assert len(started) > 3 * 5 and all(started)  # every bucket left during the backward pass
        assert_close(ours, results[0][0][0], rtol=0, atol=0)
        for name in wanted:
            assert distance(ours[name], wanted[name]) < 2e-3 > distance(plain[name], wanted[name]), name


def test_a_matrix_that_cannot_be_cut_is_not_padded():
    with pretended(0, 8):
        optimizer = made(True, made_up_config("frontier", "track3", "meta", compiled=False)).optimizer
    carried = sum(bucket.buffer.nbytes for bucket in optimizer.buckets)
    assert carried < 1.05 * sum(parameter.nbytes for parameter in optimizer.parameters.values())


RECIPES = ("contra", "contra-soft", "newton", "frontier")
SAVED_AT, STEPS = 60, 66  # between them lie a refresh of SOAP and one of Newton-Muon


def held_entries(optimizer):
    return sum(value.numel() for stack in optimizer.stacks for value in stack.state.values())


def go_on(recipe, saved, steps):
    model = toy_model(recipe, torch.float64)
    optimizer = build_optimizer(recipe, model, STEPS)
    if saved:
        model.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
    for step in steps:
        synthetic_step(model, optimizer, step, rank=rank(), ranks=world_size())
    return {"weights": weights_of(model), "optimizer": optimizer.state_dict(), "held": held_entries(optimizer)}


def awkward_steps():
    """One rank lacks a gradient, then one rank has a NaN; and validation sees other weights than training."""
    model = toy_model()
    optimizer = build_optimizer(recipe_of(Lookahead(0.5)), model)
    last = rank() == world_size() - 1
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter) if last else None
    optimizer.step()
    if last:
        model.norm1.gains.grad[0] = torch.nan
    optimizer.step()
    with optimizer.evaluation():
        shown = weights_of(model)
    return {"finite": optimizer.finite, "shown": shown, "trained": weights_of(model)}


def rank_job(folder):
    saved = torch.load(folder / "saved.pt")
    results = {recipe: go_on(recipe, saved[recipe], range(SAVED_AT, STEPS)) for recipe in RECIPES}
    return results | {"awkward": awkward_steps()}


@pytest.mark.long
def test_three_ranks_go_on_from_one_rank_as_it_would(tmp_path):
    """Three divides neither the matrices nor the rows of the embedding, and some rank owns none of a kind."""
    saved = {recipe: go_on(recipe, None, range(SAVED_AT)) for recipe in RECIPES}
    torch.save(saved, tmp_path / "saved.pt")
    results, alone = on_ranks(3, rank_job, tmp_path), rank_job(tmp_path)
    for recipe in RECIPES:
        assert sum(result[recipe]["held"] for result in results) == alone[recipe]["held"]
        for result in results:
            assert_close(result[recipe]["weights"], alone[recipe]["weights"])
            assert_close(result[recipe]["weights"], results[0][recipe]["weights"], rtol=0, atol=0)
            assert_close(result[recipe]["optimizer"], alone[recipe]["optimizer"])
    assert not alone["awkward"]["finite"]
    for result in results:
        assert_close(result["awkward"], alone["awkward"], rtol=0, atol=0)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.calls.append((operation.__name__, max(tensor.nbytes for tensor in tensors)))
        return operation(*args, **kwargs or {})


def full_size_step(recipe, own_rank, ranks):
    dist.init_process_group("fake", rank=own_rank, world_size=ranks, store=FakeStore())
    try:
        with torch.device("meta"):
            model = build_model(recipe)
        model.embed.bfloat16()
        optimizer = build_optimizer(recipe, model)
        optimizer.t = 1
        with FlopCounterMode(display=False) as flops, Collectives() as collectives:
            optimizer.step()
        return flops.get_total_flops(), collectives.calls, sum(parameter.nbytes for parameter in model.parameters())
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("recipe", ["muon", "contra-soft"])
def test_eight_ranks_share_the_work_evenly_and_send_each_byte_once(recipe):
    work, calls, sizes = zip(*(full_size_step(recipe, own_rank, 8) for own_rank in range(8)), strict=True)
    assert max(work) < 1.02 * sum(work) / 8
    assert all(sequence == calls[0] for sequence in calls)
    assert len(calls[0]) == 2 * 9 + 1  # three buckets each for the MLP and attention; embedding, head and vectors
    sent = Counter()
    for name, size in calls[0]:
        sent[next(kind for kind in ("scatter", "gather", "allreduce") if kind in name)] += size
    assert sizes[0] <= sent["scatter"] == sent["gather"] < 1.01 * sizes[0]
    assert sent["allreduce"] < 1000
