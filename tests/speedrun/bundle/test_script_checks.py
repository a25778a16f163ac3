"""What is found out about a script before it runs: its model, its randomness and its inputs."""

from dataclasses import replace

import pytest
import torch
from helpers import ROOT, logged_losses, speedrun, toy_config
from sample_logs import lines, log, verify, write_logs

import train_gpt
from speedrun import presets
from speedrun.bundle.checks import check_script
from speedrun.errors import Refusal
from speedrun.run.monitor import Monitor
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

CPU = torch.device("cpu")
RECIPE = """
import json, random, time
import numpy as np
import torch
from optimizers import *
{top}
class Mine(Stage):
    def direction(self, update, step):
        return update * {factor}
def init(model):
    default_init(model)
    {init}
RECIPE = Recipe(steps=9, init=init, groups={{"*": Group([Adam(0.8, 0.9), Mine()], lr=0.01)}})
"""


def config_of(folder, top="", factor="2", init="pass"):
    (folder / "idea.py").write_text(RECIPE.format(top=top, factor=factor, init=init))
    return toy_config("--recipe", folder / "idea.py", "--steps=3", "--log-dir", folder)


@pytest.mark.parametrize(
    ("init", "is_benchmark"),
    [
        ("model.proj.weight.data.normal_(); model.embed.requires_grad_(False)", True),
        ("m = model.blocks[0].mlp; m.forward = lambda x: m.proj(torch.nn.functional.gelu(m.fc(x)))", False),
        ("model.proj.register_forward_hook(lambda _, x, y: 1.01 * y)", False),
        ("model.proj.weight = model.embed.weight", False),
        ("model.gate = torch.nn.Parameter(torch.ones(1))", False),
        ("model.blocks[0].attn.q.register_forward_hook(lambda _, x, y: y.detach() + 0 * y)", False),
        ("model.norm2.register_forward_hook(lambda _, x, y: y if torch.is_grad_enabled() else 1.1 * y)", False),
    ],
)
def test_an_init_that_changes_the_model_is_not_the_benchmark(tmp_path, init, is_benchmark):
    config = check_script(config_of(tmp_path, init=init), is_unchecked=True).config
    assert config.benchmark_model is is_benchmark
    assert ("benchmark's loss and gradients" in config.departure()) != is_benchmark


@pytest.mark.parametrize(
    ("old", "new"),
    [("scale: float = 0.12", "scale: float = 0.125"), ("4 * width", "2 * width"), ("(1 / 1024)", "(1 / 512)")],
)
def test_an_edit_of_the_trainer_is_not_the_benchmark(tmp_path, old, new):
    (trainer := tmp_path / "train_gpt.py").write_text((ROOT / "train_gpt.py").read_text().replace(old, new))
    assert (
        check_script(config_elsewhere(trainer_parser("").parse_args(["--recipe=muon"])), trainer).config.benchmark_model
        is False
    )


def test_a_patch_of_torch_is_not_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "relu", torch.Tensor.relu)
    config = config_of(tmp_path, "torch.Tensor.relu = lambda x: torch.nn.functional.silu(x)")
    assert check_script(config).config.benchmark_model is False


def test_trying_a_script_does_not_make_its_patch_of_torch_again(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "hypot", torch.hypot)
    check_script(config_of(tmp_path, "real = torch.hypot\ntorch.hypot = lambda x, y: real(x, y) + 1"))
    assert torch.hypot(torch.tensor(3.0), torch.tensor(4.0)) == 6


def test_an_edited_preset_is_not_the_benchmark_even_if_its_log_does_not_say_so(tmp_path, monkeypatch):
    monkeypatch.setitem(presets.PRESETS, "track3", replace(presets.PRESETS["track3"], num_layers=16))
    config = config_elsewhere(trainer_parser("").parse_args(["--recipe=muon", "--steps=500"]))
    _, settings, warning = Monitor(replace(config, device="cpu"), "", config.departure()).header().splitlines()
    assert warning == "NOT THE BENCHMARK: num_layers is 16, not 12."
    assert (
        "num_layers is 16" in verify(write_logs(tmp_path, log(lines(3.2), header=f"{settings}\n")))["not_the_benchmark"]
    )


def test_a_log_of_format_1_is_judged_by_its_sizes(tmp_path):
    header = (
        "Settings: recipe='muon' seed=0 preset='track3' data='data/fineweb10B' bf16=True log_format=1\n"
        "Sizes: num_layers=12 model_dim=768 head_dim=128 seq_len=1024 batch_sequences={} val_tokens=10485760 "
        "vocab_size=50304\n"
    )
    found = [verify(write_logs(tmp_path, log(lines(3.2), header=header.format(batch)))) for batch in (512, 1024)]
    assert [one["not_the_benchmark"] for one in found] == [None, "batch_sequences is 1024, not 512."]


@pytest.mark.parametrize(
    ("top", "factor", "message"),
    [
        ("", "random.uniform(0.2, 3)", "draws from `random`"),
        ("", "np.random.rand()", "draws from `random`"),
        ("MIX = np.random.default_rng().random()", "MIX", "one seed differ"),
        ("", "(1 + time.perf_counter_ns() % 997)", "one seed differ"),
    ],
)
def test_numbers_that_the_seed_does_not_cover_are_refused(tmp_path, top, factor, message):
    with pytest.raises(Refusal, match=message):
        check_script(config_of(tmp_path, top, factor))


@pytest.mark.parametrize(
    ("top", "factor", "is_resumable"),
    [
        ("torch.manual_seed(5); MIX = torch.rand(4)", "MIX[0]", True),
        ("", "torch.rand(())", True),
        ("OWN = random.Random(0)", "OWN.random()", False),
        ("import itertools; COUNT = itertools.count(1)", "next(COUNT)", False),
    ],
)
def test_state_that_no_checkpoint_holds_is_noticed(tmp_path, top, factor, is_resumable):
    assert check_script(config_of(tmp_path, top, factor)).is_resumable == is_resumable


def test_the_seed_covers_every_generator_in_init(tmp_path):
    config = config_of(tmp_path, init="model.proj.bias.data[:2] = torch.tensor([random.random(), np.random.rand()])")
    drawn = [train_gpt.set_up(replace(config, seed=seed), CPU)[0].proj.bias[:2] for seed in (0, 0, 1)]
    assert drawn[0].equal(drawn[1]) and (drawn[0] != drawn[2]).all()
    train_gpt.train(config, CPU, monitor := Monitor(check_script(config).config, "# source"))
    assert len(logged_losses(monitor.path)) == 2


def test_the_files_that_a_script_reads_are_found_wherever_it_reads_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        (tmp_path / name).write_text("1")
    config = config_of(
        tmp_path, "A = json.load(open('a'))", "A * np.loadtxt('b').item()", "open('c').read(); open('d', 'w')"
    )
    assert {name.removeprefix(f"{tmp_path}/") for name in check_script(config).inputs} == {"a", "b", "c"}
    assert (
        check_script(
            config_of(tmp_path, factor="torch._dynamo.is_compiling() + 1", top="import warnings; warnings.warn('!')")
        ).inputs
        == []
    )


def test_a_module_beside_the_recipe_is_found_from_any_folder(tmp_path):
    (tmp_path / "beside_it.py").write_text("FACTOR = 0.123")
    config_of(tmp_path, "from beside_it import FACTOR", "FACTOR")
    assert "FACTOR = 0.123" in speedrun("bundle", tmp_path / "idea.py", "--preset=tiny")[1]
