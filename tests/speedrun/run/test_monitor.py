"""The log and the verdicts of a script that runs alone."""

import re

import pytest
from helpers import logged_losses
from supervised_runs import train

import train_gpt


def test_the_log_is_the_benchmarks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_secret")
    text = train(tmp_path, "--recipe=newton", "--steps=132", script="import torch\n").read_text()
    source, header, results = text.split("\n" + "=" * 100 + "\n")
    assert source == "import torch"
    assert re.match(r"Running PyTorch \S+ compiled for CUDA \S+ on CPU with world_size 1\n", header)
    assert "recipe='newton'" in header and " seed=0 " in header and "NOT THE BENCHMARK: the preset is tiny" in header
    pattern = r"step:(\d+)/132 val_loss:\d\.\d{5} train_time:(\d+\.\d{3})s step_avg:\d+\.\d\dms"
    steps, times = zip(*(re.fullmatch(pattern, line).groups() for line in results.splitlines()), strict=True)
    assert steps == ("0", "50", "100", "125", "131", "132")
    assert times[0] == "0.000" and sorted(times, key=float) == list(times)
    assert "hf_a_secret" not in text


@pytest.mark.parametrize("val_every", [4, 5, 8])
def test_a_bad_gradient_under_a_finite_loss_stops_a_script_at_its_next_validation(tmp_path, monkeypatch, val_every):
    calls, backpropagate = [], train_gpt.backpropagate

    def spoil_the_fourth(model, *rest):
        calls.append(backpropagate(model, *rest))
        model.proj.bias.grad[0] /= len(calls) != 4
        return calls[-1]

    monkeypatch.setattr(train_gpt, "backpropagate", spoil_the_fourth)
    with pytest.raises(SystemExit, match="1"):
        train(tmp_path, "--steps=20", val_every=val_every)
    [log] = tmp_path.glob("*/*.txt")
    assert len(calls) == val_every and log.read_text().endswith(f"is not finite at step {val_every}\n")
    assert log.read_text().splitlines()[-1].startswith("Diverged: ") and logged_losses(log)[val_every] < 9
