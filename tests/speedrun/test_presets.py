"""Sizes from the command line."""

import pytest
import torch
from helpers import logged_losses, speedrun
from supervised_runs import make_home

import train_gpt
from speedrun.errors import Refusal
from speedrun.run.monitor import Monitor
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere


def config_of(*options):
    return config_elsewhere(trainer_parser("").parse_args(["--recipe=muon", *map(str, options)]))


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--layers=6", "num_layers is 6, not 12"),
        ("--width=512", "model_dim is 512, not 768"),
        ("--head-dim=64", "head_dim is 64, not 128"),
        ("--seq-len=2048", "seq_len is 2048, not 1024"),
        ("--batch=1024", "batch_sequences is 1024, not 512"),
    ],
)
def test_another_size_is_not_the_benchmark(option, reason):
    assert config_of(option).departure() == f"NOT THE BENCHMARK: {reason}."


def test_other_validations_and_the_benchmarks_own_sizes_are():
    config = config_of("--val-every=10", "--layers=12", "--batch=512")
    assert not config.departure() and (config.val_every, config.val_every_late, config.micro_batch) == (10, 10, 64)


def test_given_sizes_win_over_those_of_the_older_model():
    config = config_of("--recipe=gpt2-muon", "--head-dim=128", "--val-every=500")
    assert (config.head_dim, config.val_every) == (128, 500)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--width=700", "do not divide"), ("--head-dim=6", "multiple of 4"), ("--width=76800", "Lower --layers"),
     ("--batch=524288", "counts sequences"), ("--layers=0", "at least 1")],
)  # fmt: skip
def test_sizes_that_cannot_work_are_refused(option, message):
    with pytest.raises(Refusal, match=message):
        config_of(option)


def test_a_batch_that_does_not_divide_the_validation_gives_the_mean_over_whole_batches(tmp_path):
    sizes = ["--layers=1", "--width=24", "--head-dim=12", "--seq-len=13", "--batch=7", "--micro-batch=3"]
    config = config_of(
        "--preset=tiny",
        *sizes,
        "--data",
        make_home(tmp_path) / "shards",
        "--steps=6",
        "--val-every=4",
        "--log-dir",
        tmp_path / "logs",
    )
    assert config.val_tokens == 4 * 7 * 13 and config_of("--preset=tiny", *sizes).val_tokens % (7 * 13) == 0
    train_gpt.train(config, torch.device("cpu"), Monitor(config, "# source"))
    losses = logged_losses(next((tmp_path / "logs").iterdir()))
    assert list(losses) == [0, 4, 6] and losses[0] == pytest.approx(torch.tensor(320.0).log().item(), abs=1e-5)


def test_the_ranks_must_divide_the_given_batch():
    status, _, said = speedrun("train", "--device=cpu", "--batch=7", "--nproc-per-node=2")
    assert status == 2 and "2 ranks do not divide the 7 sequences" in said
