"""Runs that are stopped, killed, resumed and watched: real processes and real signals, at a toy size."""

import json
import os
import random
import resource
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from helpers import Started, logged_losses, speedrun, toy_batch, toy_model, write_bytes_shards

import sample_gpt
import train_gpt
from speedrun import checkpoints, identity, presets, supervisor
from speedrun.logs.reading import read_runs
from speedrun.run.machine import fitted_to_gpus
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

SAVING = ["--checkpoint-dir=saved", "--checkpoint-every=5"]
NEWTON = ["--recipe=newton", "--set=period=4", "--steps=40"]
SMALLER = {"num_layers": 1, "model_dim": 16, "head_dim": 8, "seq_len": 16, "batch_sequences": 6, "val_tokens": 384}


def toy_trainer(arguments, prepare=None):
    presets.PRESETS["tiny"] = replace(presets.PRESETS["tiny"], **SMALLER, val_every=8)
    sys.argv = ["train_gpt.py", "--device=cpu", "--data=shards", *arguments]
    if prepare:
        prepare()
    train_gpt.main()


def make_home(folder):
    """Two training shards, so that a resumed run has to find its place in the second."""
    text = (train_gpt.__doc__ * 30).encode()
    write_bytes_shards(folder / "shards", t_val_0=text[:400], t_train_1=text[:1500], t_train_2=text[7:])
    return folder


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


def start(home, *arguments, ranks=2, prepare=None, **env):
    return Started(ranks, toy_trainer, home, arguments, prepare, **env)


def finish(home, *arguments, status=0, **options):
    started = start(home, *arguments, **options)
    assert started.wait()[0] == status, started.said()
    assert "Traceback" not in started.said()
    return started.said()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def steps_saved(home):
    return sorted(int(path.stem[5:]) for path in home.glob("saved/step-*.pt"))


def outcome(home):
    [log] = home.glob("logs/*.txt")
    return logged_losses(log), sample_gpt.load_model(home / "saved")[0].state_dict()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder, and its losses and final weights."""
    finish(home := make_home(tmp_path_factory.mktemp("unbroken")), *NEWTON, "--seed=1", "--checkpoint-dir=saved")
    return home, outcome(home)


def kill_in_a_save():
    def save_half(path, kind, content):
        with checkpoints.replacing(path) as file:
            file.write(b"PK half")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_tensors = save_half


@pytest.mark.parametrize(
    "recipe",
    [NEWTON, pytest.param(["--recipe=soap-muon", "--steps=40"], marks=pytest.mark.long)],
    ids=["newton", "soap-muon"],
)
def test_killed_and_resumed_runs_end_as_an_unbroken_one(recipe, home, tmp_path_factory):
    chance, arguments = random.Random(0), [*recipe, *SAVING, "--resume"]
    finish(home, *arguments, status=-signal.SIGKILL, prepare=kill_in_a_save)  # before any checkpoint, with no seed
    for after in (5, 20):
        started = start(home, *arguments)
        wait_for(lambda after=after: steps_saved(home)[-1:] >= [after])
        time.sleep(chance.uniform(0, 0.05))
        chance.choice(started.processes).kill()
        assert all(started.wait())
        if after == 5:
            finish(home, *arguments, status=-signal.SIGKILL, prepare=kill_in_a_save)
    finish(home, *arguments)
    [log] = home.glob("logs/*.txt")
    [run] = read_runs(log)
    finish(
        other := make_home(tmp_path_factory.mktemp("other")), *recipe, f"--seed={run.seed}", "--checkpoint-dir=saved"
    )
    torch.testing.assert_close(outcome(home), outcome(other), rtol=0, atol=0)
    times = [validation.seconds for validation in run.validations.values()]
    assert times == sorted(times) and not run.revalidated and "Resumed after step" in log.read_text()
    assert {path.name for path in home.glob("saved/*")} == {
        "run.json",
        "step-000035.pt",
        "step-000040.pt",
        "weights.pt",
    }
    text = log.read_text()
    assert "Final validation loss" in finish(home, *arguments) and log.read_text() == text


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 3)])
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint_that_any_ranks_go_on_from(number, ranks, home, unbroken):
    arguments = [*NEWTON, "--seed=1", "--checkpoint-dir=saved", "--checkpoint-every=99"]
    started = start(home, *arguments)
    wait_for(lambda: "step:8/40" in started.said())
    os.kill(started.processes[1].pid, number)
    assert started.wait()[1] == 128 + number
    [step], [log] = steps_saved(home), home.glob("logs/*.txt")
    assert 8 <= step < 40 and log.read_text().endswith(f"Stopped after step {step}\n") and "--resume" in started.said()
    finish(home, *arguments, "--resume", ranks=ranks)
    if ranks == 2:
        torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)
    assert outcome(home)[0] == pytest.approx(unbroken[1][0], abs=5e-3)


def hang_rank_1():
    backpropagate, calls = train_gpt.backpropagate, []

    def hanging(*arguments):
        calls.append(None)
        time.sleep(99 * (len(calls) > 9 and os.environ["RANK"] == "1"))
        return backpropagate(*arguments)

    train_gpt.backpropagate, sys.modules["speedrun.stopping"].LEAST_PATIENCE_S = hanging, 1


def test_a_rank_that_is_stuck_in_a_collective_leaves_soon_after_sigterm(home):
    started = start(home, *NEWTON, prepare=hang_rank_1)
    wait_for(lambda: "step:8/40" in started.said())
    time.sleep(0.5)
    started.processes[0].terminate()
    assert started.wait(20)[0] == 143 and "do not answer" in started.said()


def fill_the_disk():
    """After the first checkpoint, the kernel refuses to let a file grow to the size of another."""
    save = checkpoints.save_tensors

    def save_then_limit(*arguments):
        save(*arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    checkpoints.save_tensors = save_then_limit


def test_with_a_full_disk_the_run_goes_on_and_the_checkpoint_before_still_loads(home, unbroken):
    assert "no checkpoint of step 10 could be written" in finish(
        home, *NEWTON, *SAVING, "--seed=1", prepare=fill_the_disk
    )
    assert steps_saved(home) == [5] and not list(home.glob("saved/.*"))
    finish(home, *NEWTON, *SAVING, "--resume")
    torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)


class Hostile:
    def __reduce__(self):
        return open, ("was-run", "w")


def test_what_differs_or_is_damaged_is_refused_and_nothing_is_lost(home):
    def refusal(*arguments):
        return finish(home, *NEWTON, "--checkpoint-dir=saved", *arguments, status=2, ranks=1)

    finish(home, *NEWTON, "--seed=1", "--checkpoint-dir=saved", ranks=1, HF_TOKEN="hf_a_secret")
    files = {path: path.read_bytes() for path in (*home.glob("saved/*"), *home.glob("logs/*"))}
    assert not any(b"hf_a_secret" in content for content in files.values())
    assert "Add --resume" in refusal()
    assert "seed was 1 and is 2; steps was 40 and is 30" in refusal("--resume", "--seed=2", "--steps=30")
    assert "period was 4 and is 5" in refusal("--resume", "--set=period=5")
    assert "recipe was newton and is gpt2-newton" in refusal("--resume", "--recipe=gpt2-newton")
    shard = (path := home / "shards/t_train_2.bin").read_bytes()
    path.write_bytes(shard[:-2] + b"\1\0")
    assert "the data's checksum was" in refusal("--resume")
    assert files == {path: path.read_bytes() for path in files}
    last = home / "saved/step-000040.pt"
    last.write_bytes(files[last][:150_000] + b"\xff\xff" + files[last][150_002:])
    assert "step-000040.pt is damaged" in refusal("--resume")
    torch.save({"format": 1, "kind": "checkpoint", "run": Hostile()}, last)
    assert "more than tensors" in refusal("--resume") and not (home / "was-run").exists()


OWN_RECIPE = """
import json, os
from dataclasses import dataclass
from optimizers import *
from own_helper import shrunk
CONFIG = json.load(open("config.json"))

@dataclass(frozen=True)
class Mine(Stage):
    gains: list
    def direction(self, update, step):
        return shrunk(update) * self.gains[0] * CONFIG

stages = [Adam(0.8, 0.9), Mine([float(os.getenv("GAIN", 3))]), Decay(0.1)]
RECIPE = Recipe(steps=4, init=default_init, groups={"*": Group(stages[:: int(os.getenv("ORDER", 1))], lr=0.01)})
"""


def edit_the_library(release=None):
    read = script.read_module
    script.read_module = lambda name, text: read(name, text.replace("RMS_EPS = 2.0**-23", "RMS_EPS = 2.0**-22"))
    identity.RELEASE = supervisor.RELEASE = release or identity.RELEASE


def test_a_resumed_run_has_the_same_stages_settings_code_and_files(home):
    def resumed(*more, status=2, **options):
        return finish(
            home, "--recipe=idea.py", "--steps=7", *SAVING, "--resume", *more, status=status, ranks=1, **options
        )

    files = {"idea.py": OWN_RECIPE, "own_helper.py": "def shrunk(x):\n    return x / 2", "config.json": "1"}
    for name, text in files.items():
        (home / name).write_text(text)
    resumed(off := "--set=Decay=off", status=0)
    assert "was Adam → Mine and is Adam → Mine → Decay" in resumed()
    assert "was Adam → Mine and is Mine → Adam" in resumed(off, ORDER="-1")
    assert "Mine.gains was [3.0] and is [5.0]" in resumed(off, GAIN="5")
    for name, text in (("own_helper.py", "def shrunk(x):\n    return x / 33"), ("config.json", "2")):
        (home / name).write_text(text)
        assert f"{name.removesuffix('.py')} was" in resumed(off)
        (home / name).write_text(files[name] + "  # a comment" * name.endswith(".py"))
    assert "the module train_gpt has been edited" in resumed(off, prepare=edit_the_library)
    for name in ("saved/step-000007.pt", "saved/weights.pt", *home.glob("logs/*")):
        (home / name).unlink()
    resumed(off, status=0, prepare=partial(edit_the_library, "9.0"))
    assert "after step 5 by release 9.0" in speedrun("verify", home / "logs")[1]


def test_a_finished_run_is_never_replaced(home):
    def files():
        return {path: path.read_bytes() for path in (*home.glob("*.pt"), *home.glob("saved/w*"), *home.glob("logs/*"))}

    def run(*more, status=2):
        return finish(home, "--recipe=muon", "--steps=7", "--seed=1", *SAVING, *more, status=status, ranks=1)

    (home / "mine.pt").write_text("precious")
    assert "mine.pt exists" in run("--resume", "--save-weights=mine.pt")
    run("--resume", status=0)
    before, weights = files(), outcome(home)
    assert "left as it is" in run("--resume", "--save-weights=mine.pt")
    next(home.glob("mine-*.pt")).unlink()
    for name in ("step-000007.pt", "weights.pt"):
        (home / "saved" / name).unlink()
    run("--resume", status=0)  # the last steps are taken again, for the weights alone
    torch.testing.assert_close(outcome(home), weights, rtol=0, atol=0)
    before |= {(path := home / "saved/weights.pt"): path.read_bytes()}
    for checkpoint in home.glob("saved/step-*.pt"):
        checkpoint.unlink()
    assert "finished already" in run("--resume", status=0)
    assert "weights.pt exists" in run("--recipe=adamw")
    assert "no checkpoint is left" in run("--resume", "--save-weights=other.pt")
    (home / "saved/run.json").unlink()
    assert "weights.pt exists" in run("--recipe=adamw", "--resume")
    assert files() == before


def leave_no_room():
    def save(*arguments, save=checkpoints.save_tensors):
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    supervisor.save_tensors = save


def test_a_full_disk_at_the_last_save_is_explained_and_the_weights_can_be_had_later(home, unbroken):
    said = finish(home, *NEWTON, *SAVING, "--seed=1", prepare=leave_no_room, status=2)
    assert "weights.pt could not be written" in said and "too large" in said and "--resume" in said
    finish(home, *NEWTON, *SAVING, "--resume")
    torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)


def test_a_run_that_diverges_keeps_its_last_checkpoint(home):
    arguments = ["--recipe=muon", "--steps=9", "--set=hidden.lr=1e38", "--checkpoint-dir=saved", "--checkpoint-every=1"]
    assert "so the run has stopped" in finish(home, *arguments, status=1)
    for path in home.glob("saved/step-*.pt"):
        assert all(weight.isfinite().all() for weight in torch.load(path)["model"].values())
    first = next(home.glob("logs/*")).read_text()
    finish(home, *arguments, "--resume", status=1)
    assert [path.read_text() for path in home.glob("logs/.*")] == [first]


def test_the_final_weights_have_the_logged_loss_and_give_text(unbroken, monkeypatch, capfd):
    home, (losses, _) = unbroken
    model, sizes = sample_gpt.load_model(home / "saved/weights.pt")
    tokens = torch.tensor(list((train_gpt.__doc__ * 2).encode()[:385]))
    assert model(tokens[:-1].view(-1, 16), tokens[1:].view(-1, 16)).item() / 384 == pytest.approx(losses[40], abs=1e-4)
    monkeypatch.setattr(sys, "argv", ["", str(home / "saved"), "--prompt=The bé", "--tokens=40", "--seed=0"])
    sample_gpt.main()
    sample_gpt.main()
    said = capfd.readouterr().out
    assert (
        said.startswith("The bé") and said[: len(said) // 2] * 2 == said and len(said) > 80 and sizes["seq_len"] == 16
    )


@pytest.mark.parametrize("recipe", ["muon", "gpt2-muon"])
@pytest.mark.parametrize(("prompt", "starts"), [(3, [0] * 4 + [4] * 4 + [8] * 4), (9, [3] + [7] * 4 + [11] * 4)])
def test_sampling_recalls_what_a_whole_pass_would_compute(recipe, prompt, starts):
    model, text, found = toy_model(recipe), toy_batch(0)[0].flatten().tolist(), []
    tokens = text[:prompt]
    for logits in islice(sample_gpt.next_logits(model, tokens, window=6), len(starts)):
        found.append(logits)
        tokens.append(text[len(tokens)])
    wanted = [model(torch.tensor([text[start:end]]))[0, -1] for end, start in enumerate(starts, start=prompt)]
    torch.testing.assert_close(found, wanted)


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, whole, rows = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):  # LevelDB's log: blocks of 32 KB, and fragments with a checksum, a length and a kind
        if (left := 32768 - at % 32768) < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            rows |= {row["_step"]: row} if row else {}
            rows |= {"config": {item.key for item in record.run.config.update}} if record.HasField("run") else {}
    return rows


def test_wandb_gets_the_figures_offline_even_when_logged_out(home):
    private = {"HOME": str(home), "NETRC": str(home / "none"), "WANDB_ERROR_REPORTING": "false"}
    saving = ["--checkpoint-dir=saved", "--checkpoint-every=15"]
    said = finish(home, "--steps=16", "--wandb-matrices", *saving, **private, WANDB_BASE_URL="http://127.0.0.1:9")
    rows, [log] = wandb_history(home), home.glob("logs/*.txt")
    assert "kept offline" in said and {"seed", "world_size", "recipe/hidden.rest.lr.peak"} <= rows["config"]
    assert {step: rows[step]["val_loss"] for step in (0, 8, 16)} == pytest.approx(logged_losses(log), abs=1e-5)
    assert rows[1]["lr/hidden.rest.lr"] == 0.0375 and rows[1]["train_loss"] > rows[16]["train_loss"]
    assert rows[1]["schedule/hidden.rest.ContraToSoft.contra"] == 0.2 and rows[8]["tokens_per_second"] > 0
    name = "blocks.0.mlp.fc.weight"
    assert [step for step in range(17) if f"update_to_weight/{name}" in rows[step]] == [8, 16]
    assert 0.3 * rows[8]["lr/hidden.mlp.lr"] < rows[8][f"update_to_weight/{name}"] < 0.1  # the recipe's floor
    before, after = (torch.load(home / f"saved/step-{step:06d}.pt")["model"][name] for step in (15, 16))
    assert rows[16][f"update_to_weight/{name}"] == pytest.approx(float((after - before).norm() / after.norm()))
    assert rows[8][f"weight_sigma1/{name}"] > rows[8][f"weight_sigma2/{name}"] > rows[8][f"update_sigma1/{name}"]


def break_wandb():
    import wandb

    wandb.Run.log = lambda *_, **__: 1 / 0


def test_wandb_cannot_end_a_run(home):
    said = finish(home, "--steps=4", "--wandb", ranks=1, prepare=break_wandb, WANDB_MODE="offline", HOME=str(home))
    assert said.count("wandb failed") == 1 and "Final validation loss" in said


def test_the_trial_of_the_doctor_estimates_the_run_and_writes_nothing(home):
    said = finish(home, "--trial=3", "--steps=30")
    assert "gloo on 2 ranks" in said and "for 30 steps of contra-soft" in said and not (home / "logs").exists()


def test_the_doctor_names_every_fault(home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "file").touch()
    status, said, _ = speedrun("doctor", "--device=cpu", "--data=shards", "--checkpoint-dir=file/saved")
    assert status == 2 and [line.split()[1] for line in said.splitlines() if line.startswith("FAIL")] == [
        "data",
        "disk",
    ]


@pytest.mark.parametrize(("gigabytes", "wanted"), [(85, [64, 64]), (42, [64, 32]), (25, [16, 8]), (8, [1, 1])])
def test_a_smaller_gpu_gets_a_smaller_micro_batch(gigabytes, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    sizes = [type("GPU", (), {"total_memory": size * 1e9}) for size in (85, gigabytes)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", sizes.__getitem__)
    plans = (config_elsewhere(trainer_parser("").parse_args(["--recipe", name])) for name in ("muon", "soap-muon"))
    assert [fitted_to_gpus(config).micro_batch for config in plans] == wanted
