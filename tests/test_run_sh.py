"""Which Python and which build of torch `run.sh` takes, with stand-ins for nvidia-smi and for Python's pip."""

import os
import shutil
import subprocess

import pytest
from helpers import ROOT

CUDA_13 = "torch===2.16.0"
NO_GPUS = "#!/bin/sh\necho No devices were found; exit 6"
OLD_PYTHON = "#!/bin/sh\nexit 1"

# It notes its arguments, and keeps torch's version.py as pip would.
PYTHON = r"""#!/bin/bash
[[ $1 == -c ]] && exit
[[ $2 == venv ]] && mkdir -p "$3/bin" && exec cp "$0" "$3/bin/python"
torch=$(dirname "$0")/../lib/python3.15/site-packages/torch
built() { mkdir -p "$torch"; echo "cuda: Optional[str] = $1" >"$torch/version.py"; }
echo "${*:2}" >>"$CALLS"
case $* in
  *torch===*) [[ $OFFLINE ]] && exit 1 ;;&
  *--dry-run*) ;;
  *"pip show"*) [[ -e $torch ]] ;;
  *"pip list"*) printf '%s\n' numpy==2 torch==2 triton==3 nvidia-cudnn-cu13==9 nvidia-ml-py==1 ;;
  *"pip uninstall"*) rm -r "$torch" ;;
  *torch===*) built "'13.2'" ;;
  *requirements.txt*) [[ -e $torch ]] || built "${PLAIN_BUILD:-None}" ;;
esac
"""


class Node:
    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "programs"
        self.programs.mkdir()
        for name in ("run.sh", "requirements.txt", "pyproject.toml", ".python-version"):
            shutil.copy(ROOT / name, folder)
        self.program("python3", PYTHON)
        self.program("nvidia-smi", NO_GPUS)

    def program(self, name, text):
        (self.programs / name).write_text(text)
        (self.programs / name).chmod(0o755)

    def gpus(self, cuda, *capabilities, label="CUDA Version"):
        banner = f"| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    {label}: {cuda}     |"
        listing = "; ".join(f"echo {capability}" for capability in capabilities or ["9.0"] * 8)
        self.program("nvidia-smi", f"#!/bin/sh\ncase $* in *compute_cap*) {listing} ;; *) echo '{banner}' ;; esac")

    def run(self, *arguments, **env):
        (calls := self.folder / "calls").write_text("")
        env = os.environ | {"PATH": f"{self.programs}:{os.environ['PATH']}", "CALLS": str(calls), "PYTHON": ""} | env
        done = subprocess.run([self.folder / "run.sh", *arguments], env=env, capture_output=True, text=True)
        self.calls, self.said = calls.read_text().splitlines(), done.stderr
        self.installs = [call.removeprefix("pip install --no-compile ") for call in self.calls if "--no-comp" in call]
        return done.returncode


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("cuda", "capabilities"),
    [("13.0", ["9.0"] * 8), ("13.2", ["10.0", "7.5"]), ("14.0", ["12.0"]), ("13.0", ["[N/A]"])],
)
def test_gpus_get_the_cuda_build_and_it_is_installed_once(node, cuda, capabilities):
    node.gpus(cuda, *capabilities)
    assert node.run("--recipe", "muon") == 0
    assert node.installs == [CUDA_13, "-e ."] and node.calls[-1] == "speedrun train --recipe muon"
    assert f"because the GPU driver supports CUDA {cuda}" in node.said
    assert node.run("doctor") == 0 and node.calls == ["speedrun doctor"] and not node.said
    assert node.run("test") == 0 and node.installs == ["-e .[test]"]


def test_pyarrow_is_installed_only_for_parquet(node):
    assert node.run("data", "tokenize", "a.txt") == 0 and node.installs == ["-r requirements.txt -e ."]
    assert node.run("data", "tokenize", "a.Parquet") == 0 and node.installs == ["-r requirements.txt -e .[parquet]"]


def test_the_banner_of_a_new_driver_is_read(node):
    node.gpus("13.4", label="CUDA UMD Version")
    assert node.run("help") == 0 and node.installs[0] == CUDA_13


@pytest.mark.parametrize("before", ["'12.6'", "None"])
def test_an_environment_with_the_wrong_build_is_mended(node, before):
    assert node.run("test", PLAIN_BUILD=before) == 0 and node.installs == ["-r requirements.txt -e .[test]"]
    node.gpus("13.0")
    assert node.run("verify", "logs") == 0 and not node.installs  # it needs no GPU
    assert node.run("attempt", "muon") == 0 and node.installs == [CUDA_13, "-e ."]
    assert "pip uninstall -qy torch triton nvidia-cudnn-cu13" in node.calls


def test_a_build_that_runs_is_kept_on_a_newer_driver_and_on_a_machine_with_no_gpu(node):
    node.gpus("13.0")
    assert node.run() == 0
    node.gpus("14.0")
    assert node.run() == 0 and not node.installs
    node.program("nvidia-smi", NO_GPUS)
    assert node.run() == 0 and not node.installs


def test_the_old_build_stays_if_the_new_one_cannot_be_had(node):
    assert node.run() == 0
    node.gpus("13.0")
    assert node.run(OFFLINE="1") == 2 and not any("uninstall" in call for call in node.calls)
    assert node.run("--device", "cpu") == 0 and not node.installs


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        (["12.9"], "supports CUDA 12.9. Update the driver to 580"),
        (["11.8"], "supports CUDA 11.8"),
        (["13.0", "10.0", "7.0"], "one here has 7.0"),
        (None, "version mismatch"),
    ],
)
def test_gpus_that_torch_cannot_use_are_refused_before_the_download(node, gpus, message):
    if gpus:
        node.gpus(*gpus)
    else:
        node.program("nvidia-smi", "#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert node.run() == 2 and not node.calls and message in node.said and "--device cpu" in node.said
    assert node.run("--device=cpu") == 0 and node.installs == ["-r requirements.txt -e ."]


def test_a_new_enough_python_is_looked_for_unless_one_is_named(node):
    for name in ("python3", "python3.15", "python"):
        node.program(name, OLD_PYTHON)
    assert node.run() == 2 and "Python 3.15 or later is needed" in node.said
    node.program("python3.15", PYTHON)
    assert node.run(PYTHON="python") == 2 and "not found as: python." in node.said
    assert node.run() == 0


@pytest.mark.parametrize("is_gone", [False, True])
def test_an_environment_of_an_older_python_is_refused_and_kept_and_the_advice_works(node, is_gone):
    (python := node.folder / ".venv/bin/python").parent.mkdir(parents=True)
    python.symlink_to(node.programs / "old")
    if not is_gone:
        node.program("old", OLD_PYTHON)
    assert node.run() == 2 and not node.calls and "older than 3.15" in node.said
    subprocess.run(node.said.splitlines()[-1], shell=True, check=True)
    assert node.run() == 0 and (node.folder / ".venv-old/bin/python").is_symlink()


@pytest.mark.parametrize(("build", "installs"), [("None", [CUDA_13, "-e ."]), ("'13.2'", [])])
def test_a_dry_run_gets_an_environment_of_its_own_only_if_it_needs_one(node, build, installs):
    assert node.run(PLAIN_BUILD=build) == 0
    assert node.run("dry-run") == 0 and node.installs == installs and node.calls[-1] == "benchmarks.dry_run"
    assert (node.folder / ".venv/null-gpu").exists() == bool(installs)
    assert node.run("dry-run") == 0 and node.calls == ["benchmarks.dry_run"]
    assert node.run() == 0 and node.calls == ["speedrun train"]


def test_reproduce_gets_a_build_for_the_gpus_and_its_dry_run_the_null_gpu(node):
    assert node.run("verify", "logs") == 0
    node.gpus("13.0")
    assert node.run("reproduce", "log.txt", "--", "--dry-run", "-h") == 0 and node.installs == [CUDA_13, "-e ."]
    assert node.calls[-1].startswith("speedrun reproduce")
    assert node.run("reproduce", "log.txt", "--dry-run") == 0 and node.calls[0].startswith("benchmarks.dry_reproduce")


def test_each_extra_is_installed_when_it_is_first_needed(node):
    assert node.run("sweep", "muon") == 0 and node.installs == ["-r requirements.txt -e ."]
    assert node.run("search", "muon", "--slurm", "--wandb") == 0
    assert node.installs == [f"-r requirements.txt -e .[{extra}]" for extra in ("search", "slurm", "wandb")]
    assert node.run("attempt", "muon", "--slurm", "time=5") == 0 and not node.installs
