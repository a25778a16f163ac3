"""The model of Track 1's record 4."""

import pytest
import torch
from helpers import toy_batch, toy_model, weights_of

import train_gpt
from speedrun.run.config import validates_at
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere
from train_gpt import build_model


def test_the_older_model_has_its_own_sizes_and_the_mean_loss():
    config = config_elsewhere(trainer_parser("test").parse_args(["--recipe=gpt2-muon"]))
    assert (config.vocab_size, config.head_dim, config.batch_tokens) == (50257, 64, 524288)
    assert [step for step in range(6201) if validates_at(config, step)] == list(range(0, 6201, 100))
    assert config.departure() == "NOT THE BENCHMARK: the model is that of Track 1's record 4."
    model, twin = toy_model("gpt2-muon"), toy_model("gpt2-muon")
    loss = twin(*toy_batch(0))
    assert train_gpt.backpropagate(model, [toy_batch(0)], config) == loss
    torch.testing.assert_close(model.embed.weight.grad * 524288, torch.autograd.grad(loss, twin.embed.weight)[0])


def test_the_older_model_starts_uniform_and_has_the_papers_size():
    torch.manual_seed(0)
    for name, weight in weights_of(build_model("gpt2-newton", 512, 1, 256)).items():
        bound = weight.size(1) ** -0.5
        assert weight.abs().max() <= bound and weight.std() == pytest.approx(bound / 3**0.5, rel=0.01), name
    with torch.device("meta"):
        model = build_model("gpt2-muon")
    assert sum(weight.numel() for weight in model.parameters()) == 50257 * 768 + 12 * 12 * 768**2
    assert model.blocks[0].attn.head_dim == 64
