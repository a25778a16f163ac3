"""Each fast path of the trainer against the plain one, and the counts at the benchmark's size."""

import json
import sys

import pytest
import torch
from helpers import distance, on_ranks, run, toy_batch, toy_model, weights_of
from torch.testing import assert_close

import train_gpt
from benchmarks.contenders import Ours, baseline_for, batches_of, made_up_config
from benchmarks.counts import META, count_step, made, pretended
from benchmarks.report.accuracy import stir
from benchmarks.timing import newton_over_muon, settled
from optimizers import build_optimizer
from speedrun import cross_entropy
from speedrun.bundle.reference import plain_loss

CPU = torch.device("cpu")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK", 1)
    monkeypatch.setattr(cross_entropy, "FEWEST_ROWS", 20)  # 96 tokens make five chunks, the last one shorter


@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_and_fused_model_has_the_plain_loss_and_gradients(compiled, small_chunks, graphs):
    model = toy_model()
    model.proj.weight.data.mul_(20)  # logits that feel the cap
    weights = {name: weight.double().requires_grad_() for name, weight in weights_of(model).items()}
    if compiled:
        train_gpt.compile_by_parts(model)
    loss, wanted = model(*toy_batch(0)), plain_loss(weights, *toy_batch(0), head_dim=8)
    (0.3 * (loss + wanted)).backward()
    assert distance(loss.detach(), wanted.detach()) < 1e-6
    for name, weight in model.named_parameters():
        assert distance(weight.grad, weights[name].grad) < 1e-4, name
    assert len(graphs) == (4 if compiled else 0)  # one for the blocks, one for the norms, and two sizes of chunk


@pytest.mark.parametrize("recipe", ["muon", "gpt2-muon"])
def test_the_loss_is_that_of_the_logits_even_large_ones(recipe, small_chunks):
    model, (inputs, targets) = toy_model(recipe), toy_batch(0)
    model.embed.weight.data.mul_(100)
    wanted = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    found = model(inputs, targets)
    assert_close(found, wanted)
    assert distance(*(torch.autograd.grad(loss, model.embed.weight)[0] for loss in (found, wanted))) < 1e-5
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(inputs, targets), model.embed.weight, create_graph=True)


def test_sequences_beyond_the_rotary_table():
    model, tokens = toy_model(num_layers=1), torch.randint(37, (1, 1030), generator=torch.Generator().manual_seed(0))
    assert_close(model(tokens, tokens), plain_loss(weights_of(model), tokens, tokens, head_dim=8))


def trained_weights(make, recipe, **changes):
    config = made_up_config(recipe, "toy", "cpu", False, batch_sequences=12, micro_batch=2, num_layers=3, **changes)
    contender, started = make(config, CPU), []
    stir(contender.model)
    for batch, _ in zip(batches_of(config, CPU), range(3), strict=False):
        contender.backpropagate(batch)
        started += [lane.is_reducing for lane in getattr(contender.optimizer, "lanes", ())]
        contender.update()
    contender.finish()
    return weights_of(contender.model), started


def overlapped_and_plain(_):
    layout.LANE_BYTES = 20_000
    return [trained_weights(make, "muon") for make in (Ours, baseline_for)]


def test_on_three_ranks_overlapped_steps_and_the_baseline_give_the_weights_of_one_process(tmp_path):
    wanted, results = trained_weights(baseline_for, "muon")[0], on_ranks(3, overlapped_and_plain, tmp_path)
    for (ours, started), (plain, _) in results:
        assert len(started) > 3 * 5 and all(started)  # every lane left during the backward pass
        assert_close(ours, results[0][0][0], rtol=0, atol=0)
        for name in wanted:
            assert distance(ours[name], wanted[name]) < 2e-3 > distance(plain[name], wanted[name]), name


@pytest.mark.long
def test_a_model_with_hooks_does_not_take_the_graphs_of_one_without(graphs):
    found = newton_over_muon(made_up_config("newton", "toy", "cpu", compiled=True, num_layers=1), CPU, rounds=1)
    assert found["extra"]["median"] > -1  # Newton-Muon raises if its refresh has seen no inputs


def test_both_contenders_can_skip_to_the_last_phase_of_frontier():
    config = made_up_config("frontier", "toy", "cpu", compiled=False, num_layers=1)
    for make in (Ours, baseline_for):
        contender, _ = settled(make, config, CPU, late=True)
        assert contender.optimizer.t > 2200 and all(p.isfinite().all() for p in contender.model.parameters())


def test_a_backward_pass_too_many_is_an_error_and_zero_grad_starts_afresh():
    model = toy_model()
    optimizer = build_optimizer("muon", model)
    optimizer.overlap(model, list(model.blocks), passes=1)
    for _ in range(2):
        optimizer.zero_grad()
        model(*toy_batch(0)).backward()
    with pytest.raises(RuntimeError, match="over the 1 backward passes"):
        model(*toy_batch(0)).backward()


def test_the_full_size_step_traces_with_no_graph_break_and_then_compiles_nothing():
    traced, config = [], made_up_config("muon", "track3", "meta", compiled=True)
    tokens = torch.empty(64, 1024, dtype=torch.int64, device=META)
    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend=lambda graph, _: traced.append(graph) or graph):
        ours, counts = made(True, config), []
        for _ in range(2):
            ours.backpropagate([(tokens, tokens)])
            ours.update()
            counts.append(len(traced))
    assert counts[0] == counts[1] == 3 + len(ours.optimizer.buckets)  # the block, the norm and the loss


def test_on_eight_ranks_the_counts_meet_their_goals():
    plain, ours = (count_step(is_ours, "muon", 8) for is_ours in (False, True))
    assert ours["model_flops"] == plain["model_flops"] and ours["optimizer_flops"] < 0.8 * plain["optimizer_flops"]
    assert ours["sent_bytes"] < 0.8 * plain["sent_bytes"] and ours["hidden_share"] > 0.6
    assert ours["peak_bytes"] < 0.5 * plain["peak_bytes"]


def test_a_matrix_that_cannot_be_cut_is_not_padded():
    with pretended(0, 8):
        optimizer = made(True, made_up_config("frontier", "track3", "meta", compiled=False)).optimizer
    carried = sum(lane.buffer.nbytes for lane in optimizer.lanes)
    assert carried < 1.05 * sum(parameter.nbytes for parameter in optimizer.parameters.values())


def test_a_part_of_the_report_that_fails_does_not_end_it(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--device=cpu", "--out", tmp_path, "--only"]
    done = run(*command, "iteration", "train-adamw", "classes", "--micro-batch=99999")
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert {name: part["status"] for name, part in parts.items()} == {
        "iteration": "passed",
        "classes": "passed",
        "train-adamw": "FAILED",
    }
    assert done.returncode == 1 and "train-adamw: FAILED" in (tmp_path / "report.txt").read_text()
