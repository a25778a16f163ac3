"""The model against the benchmark's formulas, the batches, and the loop in one process and in several."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    FIRST_RECIPES,
    distance,
    logged_losses,
    on_ranks,
    toy_batch,
    toy_config,
    toy_model,
    weights_of,
    write_shard,
)
from reference.written_out_model import written_out_loss
from supervised_runs import train
from torch.testing import assert_close

import train_gpt
from benchmarks.contenders import made_up_config
from benchmarks.counts import META, made
from optimizers import RECIPE_NAMES
from speedrun.bundle.reference import plain_loss
from speedrun.data.sources import find_shards
from speedrun.run.monitor import Monitor
from train_gpt import build_model

LOOKING_AHEAD = ("soap-muon", "soap-toner", "frontier", "newton-frontier", "ema-nesterov")


def test_loss_and_gradients():
    model = toy_model()
    with torch.no_grad():
        model.proj.weight.mul_(20)  # logits that feel the cap
        model.embed.weight.mul_(3e-4)  # inputs that feel the ε
    weights = {name: weight.detach().double().requires_grad_() for name, weight in model.named_parameters()}
    loss, wanted = model(*toy_batch(0)), written_out_loss(weights, *toy_batch(0))
    (loss + wanted).backward()
    assert distance(loss.detach(), wanted.detach()) < 1e-6
    for name, weight in model.named_parameters():
        assert distance(weight.grad, weights[name].grad) < 1e-4, name


def test_the_default_size_is_the_benchmarks():
    with torch.device("meta"):
        model = build_model("muon")
    block = 12 * 768**2 + 9 * 768 + 2 * 768
    assert sum(weight.numel() for weight in model.parameters()) == 12 * block + 50304 * (2 * 768 + 1) + 2 * 768
    assert model.blocks[0].attn.head_dim == 128


def losses_by_recipe(folder, *options):
    sooner = {"newton": ["--set=period=8"]}
    logs = {
        name: train(folder, "--recipe", name, "--steps=30", *sooner.get(name, []), *options) for name in FIRST_RECIPES
    }
    return {recipe: log and logged_losses(log) for recipe, log in logs.items()}


def in_both_dtypes(folder):
    return losses_by_recipe(folder), losses_by_recipe(folder, "--bf16")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return losses_by_recipe(tmp_path_factory.mktemp("alone"))


def assert_agree(found, wanted, tolerance=2e-3):
    for recipe in FIRST_RECIPES:
        allowed = max(tolerance, 0.05) if recipe == "contra-soft" else tolerance  # SOAP amplifies rounding
        assert found[recipe] == pytest.approx(wanted[recipe], abs=allowed), recipe


def test_every_recipe_learns_and_a_seed_repeats_exactly(tmp_path, alone):
    assert all(losses[30] < losses[0] - 1.5 for losses in alone.values())
    assert losses_by_recipe(tmp_path) == alone
    assert logged_losses(train(tmp_path, "--recipe=muon", "--steps=30", "--seed=1")) != alone["muon"]


@pytest.mark.parametrize("bf16", ["--no-bf16", "--bf16"])
@pytest.mark.parametrize("recipe", [name for name in RECIPE_NAMES if name not in FIRST_RECIPES])
def test_the_other_recipes_learn(tmp_path, recipe, bf16):
    log = train(tmp_path, "--recipe", recipe, "--steps=33", bf16)
    assert logged_losses(log)[33] < logged_losses(log)[0] - 0.5
    scored, raw = re.findall(r"val_loss:(\S+)(?: val_raw_loss:(\S+))?", log.read_text())[-1]
    assert bool(raw) == (recipe in LOOKING_AHEAD) and (scored != raw or recipe == "ema-nesterov")


def test_another_micro_batch_agrees(tmp_path, alone):
    assert_agree(losses_by_recipe(tmp_path, "--micro-batch=3"), alone)


@pytest.mark.long
def test_four_ranks_agree(tmp_path, alone):
    first, *others = on_ranks(4, losses_by_recipe, tmp_path)
    assert_agree(first, alone)
    assert not any(any(losses.values()) for losses in others)


def test_two_ranks_agree_and_train_in_the_gpus_dtypes_too(tmp_path, alone):
    wide, narrow = on_ranks(2, in_both_dtypes, tmp_path)[0]
    assert_agree(wide, alone)
    assert_agree(narrow, alone, tolerance=0.06)
    assert all(narrow[recipe] != alone[recipe] for recipe in FIRST_RECIPES)


@pytest.mark.long
def test_a_compiled_run_compiles_nothing_once_the_clock_has_started(tmp_path, alone, graphs, monkeypatch):
    counts, validated = [], Monitor.validated
    monkeypatch.setattr(Monitor, "validated", lambda *args: (validated(*args), counts.append(len(graphs))))
    log = train(tmp_path, "--recipe=newton", "--steps=30", "--set=period=8", "--micro-batch=4", compiled=True)
    assert counts[0] == counts[-1] > 3
    assert logged_losses(log) == pytest.approx(alone["newton"], abs=2e-3)


CPU = torch.device("cpu")


LARGE_VOCABULARY = 2**14  # with it, a chunk of the loss has at most 64 tokens
CHUNKED_BATCH = toy_batch(0, rows=17)  # 136 tokens make three chunks, the last one shorter


@pytest.mark.parametrize("compiled", [False, True])
def test_the_chunked_model_has_the_plain_loss_and_gradients(compiled, graphs):
    config = replace(toy_config("--recipe=muon"), num_layers=2, vocab_size=LARGE_VOCABULARY, compiled=compiled)
    model, _ = train_gpt.set_up(config, CPU)
    model.load_state_dict(toy_model(vocab_size=LARGE_VOCABULARY).state_dict())
    model.proj.weight.data.mul_(20)  # logits that feel the cap
    weights = {name: weight.double().requires_grad_() for name, weight in weights_of(model).items()}
    loss, wanted = model(*CHUNKED_BATCH), plain_loss(weights, *CHUNKED_BATCH, head_dim=8)
    (0.3 * (loss + wanted)).backward()
    assert distance(loss.detach(), wanted.detach()) < 1e-6
    for name, weight in model.named_parameters():
        assert distance(weight.grad, weights[name].grad) < 1e-4, name
    assert len(graphs) == (4 if compiled else 0)  # one for the blocks, one for the norms, and two sizes of chunk


@pytest.mark.parametrize("recipe", ["muon", "gpt2-muon"])
def test_the_loss_is_that_of_the_logits_even_large_ones(recipe):
    model, (inputs, targets) = toy_model(recipe, vocab_size=LARGE_VOCABULARY), CHUNKED_BATCH
    model.embed.weight.data.mul_(100)
    wanted = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    found = model(inputs, targets)
    assert_close(found, wanted)
    assert distance(*(torch.autograd.grad(loss, model.embed.weight)[0] for loss in (found, wanted))) < 1e-5
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(inputs, targets), model.embed.weight, create_graph=True)


@pytest.mark.parametrize("recipe", ["muon", "gpt2-muon"])
def test_a_model_that_is_compiled_whole_can_be_validated(recipe):
    model = toy_model(recipe, num_layers=1)
    with torch.no_grad():
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(*toy_batch(0)), model(*toy_batch(0)))


def test_a_sequence_may_be_longer_than_the_benchmarks():
    model, tokens = toy_model(num_layers=1), torch.randint(37, (1, 1030), generator=torch.Generator().manual_seed(0))
    assert_close(model(tokens, tokens), plain_loss(weights_of(model), tokens, tokens, head_dim=8))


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
    assert counts[0] == counts[1] == 3 + len(ours.optimizer.stacks)  # the block, the norm and the loss


CONFIG = toy_config()
BATCH = CONFIG.batch_tokens


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_batches_follow_the_benchmarks_rule(tmp_path, monkeypatch, ranks):
    lengths = [3 * BATCH + 1, 2 * BATCH + 2, BATCH, 2 * BATCH + 50]
    shards = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for number, shard in enumerate(shards):
        write_shard(tmp_path / f"medieval_train_{number:06d}.bin", shard)
    write_shard(tmp_path / "medieval_val_000000.bin", shards[0])
    (tmp_path / "._medieval_train_000000.bin").write_bytes(b"left by macOS")
    data, share = find_shards(tmp_path, 6, CONFIG).data.open_shards()[1:], BATCH // ranks
    config = replace(CONFIG, micro_batch=3)
    monkeypatch.setattr(train_gpt, "world_size", lambda: ranks)
    for rank in range(ranks):
        monkeypatch.setattr(train_gpt, "rank", lambda rank=rank: rank)
        batches = [train_gpt.read_batch(*place, config, CPU) for place in train_gpt.batch_places(data, config)]
        assert len(batches) == 6
        index = position = 0
        for batch in batches:
            while position + BATCH + 1 >= len(shards[index]):
                index, position = index + 1, 0
            tokens = shards[index][position + rank * share :][: share + 1].tolist()
            inputs, targets = (torch.cat(parts) for parts in zip(*batch, strict=True))
            assert inputs.size(1) == CONFIG.seq_len
            assert (inputs.flatten().tolist(), targets.flatten().tolist()) == (tokens[:-1], tokens[1:])
            position += BATCH


def test_a_negative_target_is_an_error_and_not_the_last_token():
    model, tokens = train_gpt.build_model("muon", 64, 1, 16, 8), torch.zeros(1, 4, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(tokens, tokens - 1)
