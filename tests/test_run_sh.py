"""Which build of torch `run.sh` installs, with stand-ins for nvidia-smi and for Python's pip."""

import os
import shutil
import subprocess

import pytest
from helpers import ROOT

INDEX = "https://download.pytorch.org/whl"
CUDA_13, CUDA_12 = "torch===2.13.0", f"torch==2.13.0+cu126 --index-url {INDEX}/cu126"
BLACKWELL = f"torch==2.11.0+cu128 --index-url {INDEX}/cu128"

# It notes its arguments, and keeps torch's version.py as pip would.
PYTHON = r"""#!/bin/bash
[[ $1 == -c ]] && exit
[[ $2 == venv ]] && mkdir -p "$3/bin" && exec cp "$0" "$3/bin/python"
torch=$(dirname "$0")/../lib/python3.11/site-packages/torch
built() { mkdir -p "$torch"; echo "cuda: Optional[str] = $1" >"$torch/version.py"; }
echo "${*:2}" >>"$CALLS"
case $* in
  *--index-url*) [[ $OFFLINE ]] && exit 1 ;;&
  *--dry-run*) ;;
  *"pip show"*) [[ -e $torch ]] ;;
  *"pip list"*) printf '%s\n' numpy==2 torch==2 triton==3 nvidia-cudnn-cu13==9 nvidia-ml-py==1 ;;
  *"pip uninstall"*) rm -r "$torch" ;;
  *+cu126*) built "'12.6'" ;;
  *+cu128*) built "'12.8'" ;;
  *torch===*) built "'13.0'" ;;
  *requirements.txt*) [[ -e $torch ]] || built "${PLAIN_BUILD:-None}" ;;
esac
"""


class Node:
    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "programs"
        self.programs.mkdir()
        for name in ("run.sh", "requirements.txt", "pyproject.toml"):
            shutil.copy(ROOT / name, folder)
        self.program("python3", PYTHON)
        self.program("nvidia-smi", "#!/bin/sh\necho No devices were found; exit 6")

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
    ("cuda", "capabilities", "build"),
    [
        ("13.0", ["9.0"], CUDA_13),
        ("13.2", ["10.0"], CUDA_13),
        ("12.8", ["9.0"] * 8, CUDA_12),
        ("12.4", ["8.0"], CUDA_12),
        ("12.0", ["9.0"], CUDA_12),
        ("13.0", ["9.0", "7.0"], CUDA_12),  # CUDA 13 has dropped Volta
        ("12.8", ["10.0"], BLACKWELL),
        ("12.9", ["12.0", "8.9"], BLACKWELL),
        ("12.4", ["[N/A]"], CUDA_12),
    ],
)
def test_the_build_fits_the_driver_and_the_gpus_and_is_installed_once(node, cuda, capabilities, build):
    node.gpus(cuda, *capabilities)
    assert node.run("--recipe", "muon") == 0
    assert node.installs == [build, "-e ."] and node.calls[-1] == "speedrun train --recipe muon"
    assert f"because the GPU driver supports CUDA {cuda}" in node.said
    assert node.run("doctor") == 0 and node.calls == ["speedrun doctor"] and not node.said
    assert node.run("test") == 0 and node.installs == ["-e .[test]"]


def test_pyarrow_is_installed_only_for_parquet(node):
    assert node.run("data", "tokenize", "a.txt") == 0 and node.installs == ["-r requirements.txt -e ."]
    assert node.run("data", "tokenize", "a.Parquet") == 0 and node.installs == ["-r requirements.txt -e .[parquet]"]


def test_the_banner_of_a_new_driver_is_read_and_the_index_can_be_a_mirror(node):
    node.gpus("12.9", label="CUDA UMD Version")
    assert node.run("help", TORCH_INDEX="file:///mirror") == 0
    assert node.installs[0] == "torch==2.13.0+cu126 --index-url file:///mirror/cu126"


@pytest.mark.parametrize(("before", "cuda", "after"), [("'13.0'", "12.6", CUDA_12), ("None", "13.0", CUDA_13)])
def test_an_environment_with_the_wrong_build_is_mended(node, before, cuda, after):
    assert node.run("test", PLAIN_BUILD=before) == 0 and node.installs == ["-r requirements.txt -e .[test]"]
    node.gpus(cuda)
    assert node.run("verify", "logs") == 0 and not node.installs  # it needs no GPU
    assert node.run("attempt", "muon") == 0 and node.installs == [after, "-e ."]
    assert "pip uninstall -qy torch triton nvidia-cudnn-cu13" in node.calls


def test_a_build_that_runs_is_kept_on_a_newer_driver_and_on_a_machine_with_no_gpu(node):
    node.gpus("12.4")
    assert node.run() == 0
    node.gpus("13.0")
    assert node.run() == 0 and not node.installs
    node.program("nvidia-smi", "#!/bin/sh\necho No devices were found; exit 6")
    assert node.run() == 0 and not node.installs


def test_the_old_build_stays_if_the_new_one_cannot_be_had(node):
    assert node.run(PLAIN_BUILD="'13.0'") == 0
    node.gpus("12.4")
    assert node.run(OFFLINE="1") == 2 and not any("uninstall" in call for call in node.calls)
    assert node.run("--device", "cpu") == 0 and not node.installs


@pytest.mark.parametrize(("fault", "message"), [("old", "supports CUDA 11.8"), ("broken", "version mismatch")])
def test_a_driver_that_no_build_fits_is_refused_before_the_download(node, fault, message):
    node.gpus("11.8")
    if fault == "broken":
        node.program("nvidia-smi", "#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert node.run() == 2 and not node.calls and message in node.said and "--device cpu" in node.said
    assert node.run("--device=cpu") == 0 and node.installs == ["-r requirements.txt -e ."]


@pytest.mark.parametrize(("build", "installs"), [("None", [CUDA_13, "-e ."]), ("'13.0'", [])])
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
