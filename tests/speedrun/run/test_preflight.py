"""From the options to the configuration of a run."""

import pytest
import torch
from helpers import speedrun, synthetic_step, toy_config, toy_model, weights_of, write_shard

from optimizers import build_optimizer
from speedrun.errors import Refusal
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_here


def test_runs_with_no_seed_are_independent():
    options = trainer_parser("test").parse_args(["--device=cpu"])
    assert len({config_here(options).seed for _ in range(3)}) == 3


def test_the_older_models_vocabulary_is_not_padded(tmp_path):
    for name in ("a_val_000000.bin", "a_train_000001.bin"):
        write_shard(tmp_path / name, [50257] * 5000)
    assert toy_config("--data", tmp_path, "--steps=1").vocab_size == 50304
    with pytest.raises(Refusal, match="beyond the vocabulary of 50257"):
        toy_config("--data", tmp_path, "--steps=1", "--recipe=gpt2-muon")


def test_a_short_run_of_newton_is_not_muon():
    def trained(*options):
        config = toy_config("--recipe=newton", "--steps=32", *options)
        optimizer = build_optimizer(config.recipe, model := toy_model(num_layers=1), config.steps)
        optimizer.t = 31
        optimizer.zero_grad()
        synthetic_step(model, optimizer, 31)
        return weights_of(model)["blocks.0.mlp.fc.weight"]

    assert not torch.allclose(trained(), trained("--set=Newton=off"), atol=1e-6)


def test_a_length_in_the_recipe_is_the_length_of_the_run_on_any_preset():
    config = toy_config("--set=steps=40")
    assert (config.steps, config.scored_step) == (40, 40)
    assert " steps=3000," in speedrun("bundle", "--set=steps=3000")[1].partition("\nCONFIG = ")[2]
