"""The path that GPUs take, on the null GPU. A crash, a late compile or a new host wait fails here."""

import json
import subprocess

import pytest
from helpers import ROOT, speedrun

pytestmark = pytest.mark.null_gpu

SOAP = [("refresh", place) for place in ("Refreshing.refresh", "eigendecompose", "cholesky_q")]
# By recipe: its kinds of step, and every place at which one of them makes a thread wait for the GPU.
EXPECTED = {
    "frontier": (8, [*SOAP, ("main", "Preparing.sum_grads"), ("main", "eigendecompose")]),
    "contra-soft": (3, SOAP),
    "soap-muon": (3, SOAP),
    "soap-toner": (3, [*SOAP, ("main", "LateRead.tolist")]),
    "newton": (2, [("main", "LateRead.tolist"), ("main", "Newton.absorb")]),
}
QUICK = ["--preset=tiny", "--steps=30", "--no-triton"]

IDEA = """
from dataclasses import dataclass
import torch
from optimizers import *

CALLS = [0]

@dataclass(frozen=True)
class Idea(Stage):
{}

RECIPE = Recipe(steps=30, init=default_init, groups={{"*": Group([Idea()], lr=0.01)}})
"""


@pytest.fixture
def dry_run(tmp_path):
    def run(*options):
        command = [ROOT / "run.sh", "dry-run", *options, "--json=report.json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        said = done.stdout + done.stderr
        assert (tmp_path / "report.json").exists(), said
        report = json.loads((tmp_path / "report.json").read_text())
        assert done.returncode == bool(report["faults"]), said
        return report, said

    return run


def idea(tmp_path, stage="    def direction(self, update, step):\n        return update / 2"):
    (tmp_path / "idea.py").write_text(IDEA.format(stage))
    return "--recipe=idea.py"


def attention_of(report):
    return [name.split()[-1] for name in report["estimated"]["parts"] if "attention" in name]


# Triton takes minutes over these recipes' kernels. So the quick form leaves it out, and runs one rank.
MANY_KERNELS, QUICK_FORM = ("frontier", "soap-muon", "soap-toner"), "--no-triton --rank=0"


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        *((recipe, QUICK_FORM if recipe in MANY_KERNELS else "") for recipe in EXPECTED),
        *(pytest.param(recipe, "", marks=pytest.mark.slow) for recipe in MANY_KERNELS),
    ],
)
def test_the_benchmarks_script_runs_through_all_its_phases(dry_run, recipe, options):
    (kinds, waits), (report, said) = EXPECTED[recipe], dry_run("--recipe", recipe, *options.split())
    assert not report["faults"] and len(report["kinds"]) == kinds, said
    assert {(wait["thread"], wait["place"].partition(":")[0]) for wait in report["waits"]} == set(waits)
    assert report["attention"] == "cuDNN" and attention_of(report) == ["cudnn"]
    parts = report["estimated"]["parts"]
    assert not [name for name in parts if "uncosted" in name]
    has_tf32 = recipe in ("frontier", "soap-toner")
    assert [name for name in parts if "tf32" in name] == ["optimizer: product tf32"] * has_tf32
    # 6 FLOPs for each weight and token: the simulation has seen every product of the model.
    flops = 6 * 768 * (144 * 768 + 50304) * 65536
    if recipe == "soap-toner":  # ZZᵀ of each layer's four inputs, at 94 positions of each sequence
        flops += 12 * 2 * (3 * 768**2 + 3072**2) * 94 * 64
    assert parts["model: product bf16"]["tflop"] == pytest.approx(flops / 1e12, rel=0.01)


@pytest.mark.parametrize("recipe", ["muloco", "muown", "dynmuon", "kl-soap", "shampoo"])
def test_other_families_of_stages_compile_nothing_late(dry_run, recipe):
    report, said = dry_run("--recipe", recipe, *QUICK, "--rank=0")
    assert not report["faults"] and report["graphs"], said


def test_classes_of_torch_optim_run_beside_the_compiled_model(dry_run):
    kinds = {"embed": "Adafactor", "head": "AdamW", "vectors": "NAdam"}
    changes = [f"--set={group}.Adam=TorchOptimizer(torch.optim.{kind})" for group, kind in kinds.items()]
    report, said = dry_run("--recipe=muon", *changes, *QUICK, "--nproc-per-node=1")
    assert not report["faults"] and report["graphs"] and "Wrapping.sum_grads" in said, said


def test_a_wait_in_an_ordinary_step_is_found(dry_run, tmp_path):
    stage = "    def direction(self, update, step):\n        return update / update.norm().item()"
    report, _ = dry_run(idea(tmp_path, stage), *QUICK, "--no-compile")
    assert len(report["faults"]) == 1 and "Idea.direction: return update / update.norm().item()" in report["faults"][0]


def test_a_late_compile_is_found(dry_run, tmp_path):
    stage = (
        "    def direction(self, update, step):\n        return update * (CALLS[0] > 0)\n"
        "    def prepare_due(self, t):\n        return t == 20\n"
        "    def prepare(self, grad, state):\n        CALLS[0] = 1"
    )
    report, _ = dry_run(idea(tmp_path, stage), *QUICK, "--rank=7")
    assert len(report["faults"]) == 1 and "compiled after the warm-up" in report["faults"][0]


def test_a_crash_that_only_a_gpu_has_is_found(dry_run, tmp_path):
    stage = "    def direction(self, update, step):\n        return update @ torch.eye(update.size(-1))"
    report, said = dry_run(idea(tmp_path, stage), *QUICK, "--no-compile")
    assert "crashed" in report["faults"][0] and "same device" in said and "update @ torch.eye" in said


@pytest.mark.parametrize(
    ("options", "name", "kernel"),
    [
        (["--no-cudnn-attention"], "FlashAttention", "flash"),
        (["--cudnn-attention", "--no-bf16"], "memory-efficient", "efficient"),
        (["--recipe=gpt2-newton", "--set=Newton.period=8", "--nproc-per-node=1"], "cuDNN", "cudnn"),
    ],
)
def test_no_option_ends_on_the_math_back_end(dry_run, options, name, kernel):
    report, said = dry_run("--recipe=muon", *QUICK, "--no-compile", *options)
    assert not report["faults"] and report["attention"] == name and attention_of(report) == [kernel], said


# The recipe file goes into the script whole, so each rank makes this patch. An import would bring in a copy instead.
FAILING_CUDNN = """
import sys

def failing_attend(op, backend, is_backward, given):
    if backend == "cudnn" and is_backward:
        raise RuntimeError("No execution plans support the graph.")
    return real_attend(op, backend, is_backward, given)

null_gpu = sys.modules.get("benchmarks.null_gpu.device")
if null_gpu is not None:
    real_attend, null_gpu.attend = null_gpu.attend, failing_attend
"""


def test_a_compiled_run_falls_back_if_cudnn_fails_in_the_backward_pass(dry_run, tmp_path):
    recipe = idea(tmp_path)
    with (tmp_path / "idea.py").open("a") as file:
        file.write(FAILING_CUDNN)
    report, said = dry_run(recipe, *QUICK)
    assert not report["faults"] and attention_of(report) == ["flash"], said
    assert report["attention"] == "FlashAttention, since cuDNN failed its trial"


def test_reproduce_starts_a_script_with_its_variables_and_arguments_and_writes_nothing(tmp_path):
    script = speedrun("bundle", "muon", "--preset=tiny", "--device=cuda", "--no-compile")[1]
    check = "import os, sys\nassert (sys.argv[1:], os.environ['NAME']) == (['--seed', '5'], 'run 5')\n"
    (tmp_path / "script.py").write_text(script.replace("\nimport ", f"\n{check}import ", 1))
    command = [ROOT / "run.sh", "reproduce", "script.py", "--out=a", "--first-seed=5", "--dry-run"]
    command += ["--env=NAME=run {seed}", "--", "--seed", "{seed}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Estimated: " in done.stdout, done.stdout + done.stderr
    assert not (tmp_path / "a").exists()


SUBGROUP = """
import torch
import torch.distributed as dist

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
group, weight = dist.new_group([0, 1]), torch.ones(8, device="cuda", requires_grad=True)
while True:
    weight.sum().backward()
    dist.all_reduce(weight.grad, group=group)
    dist.all_gather_single(torch.empty(16, device="cuda"), weight.grad, group=group)
"""


def test_a_script_may_make_a_subgroup(dry_run, tmp_path):
    (tmp_path / "script.py").write_text(SUBGROUP)
    report, said = dry_run("--script=script.py", "--no-triton")
    assert not report["faults"] and "network: collective all_reduce" in report["estimated"]["parts"], said


def test_the_compiler_does_not_advise_tf32(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_LOGS", "recompiles")  # which shows the rank's output
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    stage = "    def direction(self, update, step):\n        return update @ update.mT @ update"
    report, said = dry_run(idea(tmp_path, stage), *QUICK, "--nproc-per-node=1")
    assert not report["faults"] and "step:0/" in said and "TensorFloat32" not in said


@pytest.mark.parametrize(
    "parts",
    [
        ["uncompiled", "cudnn", "waits", "model", "train-muon", "time-muon", "profile"],
        ["train-newton", "time-newton", "roots", "prices", "rank-muon"],
    ],
)
def test_the_parts_of_the_gpu_report_run(tmp_path, parts):
    command = [ROOT / "run.sh", "gpu-report", "--null-gpu", "--out", tmp_path, "--only", *parts]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert {name: part["status"] for name, part in found.items()} == dict.fromkeys(parts, "passed"), done.stdout
    assert not any(part["lines"] or part["figures"] for part in found.values())  # they would be made up
