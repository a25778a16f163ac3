"""Attempts, sweeps and searches on a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, logged_losses, speedrun, write_bytes_shards
from one_node_slurm import one_node_slurm, wait_until

from speedrun.cli import speedrun_parser
from speedrun.experiments import cluster, commands
from speedrun.experiments.attempt import Attempt

TOY = ["--preset=tiny", "--layers=1", "--width=16", "--head-dim=8", "--seq-len=16", "--batch=6", "--data=shards"]
ONE_RUN = [*TOY, "--steps=600", "--val-every=20", "--seeds=1", "--nproc-per-node=1"]


@pytest.fixture(scope="module")
def slurm():
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("this needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with one_node_slurm() as variables, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", variables["SLURM_CONF"])
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    text = (ROOT / "train_gpt.py").read_bytes() * 6
    write_bytes_shards(tmp_path / "shards", t_val_0=text[:400], t_train_1=text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("setting", "message"),
    [("gpu", "NAME=VALUE"), ("time=5\nrm", "NAME=VALUE"), ("nodes=2", "Leave out nodes"), ("parallel=0", "at least 1")],
)
def test_a_bad_setting_is_refused_before_anything_is_written(here, setting, message):
    status, _, said = speedrun("attempt", "muon", *ONE_RUN, "--out=a", "--slurm", setting)
    assert status == 2 and message in said and not (here / "a").exists()


def test_the_benchmark_asks_for_a_node_of_gpus_although_the_login_node_has_none(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    options = speedrun_parser().parse_args(["attempt", "muon", "--out=a", "--slurm", "time=30", "mail-type=END"])
    attempt = Attempt.__new__(Attempt)
    attempt.device, attempt.ranks = commands.device_of(options), commands.ranks_of(options)
    wanted = {"time": "30", "mail_type": "END", "gpus_per_node": 8, "cpus_per_task": 32, "requeue": True}
    assert cluster.Cluster(options.slurm).asked_for(attempt) == wanted
    assert "gpus_per_node" not in cluster.Cluster(["gres=gpu:h100:8"]).asked_for(attempt)


def launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "speedrun", *arguments], stderr=subprocess.PIPE, text=True)


@pytest.mark.long
def test_a_run_survives_both_kinds_of_preemption_a_stop_and_the_death_of_its_command(slurm, here):
    assert speedrun("attempt", "muon", *ONE_RUN, "--out=local")[0] == 0
    assert "Slurm has refused" in speedrun("attempt", "muon", *ONE_RUN, "--out=b", "--slurm", "partition=none")[2]
    out, preempt = here / "two words", ["srun", "--partition=urgent", "--cpus-per-task=2", "true"]

    def wait_for_a_step_after(resumes):
        logs = lambda: (log.read_text().split("\nResumed after") for log in out.glob("work/*/logs/*.txt"))  # noqa: E731
        wait_until(lambda: any(len(parts) == resumes + 1 and " train_loss:" in parts[-1][-30:] for parts in logs()))

    with launch("attempt", "muon", *ONE_RUN, "--out", out, "--slurm", "partition=cancelled") as command:
        wait_for_a_step_after(0)
        subprocess.run(preempt, check=True)
        wait_for_a_step_after(1)
        command.send_signal(signal.SIGINT)
        assert "Interrupted" in command.communicate()[1]
    with launch("attempt", "--out", out, "--slurm") as command:
        wait_for_a_step_after(2)
        command.kill()
    subprocess.run(preempt, check=True)
    status, _, said = speedrun("attempt", "--out", out, "--slurm")
    assert status == 0 and "is still running" in said and Attempt.open(out).starts == {0: 3}, said
    assert (out / "seed-0.txt").read_text().count("\nResumed after step") == 3
    assert logged_losses(out / "seed-0.txt") == logged_losses(here / "local/seed-0.txt")


@pytest.mark.long
def test_a_forked_search_goes_as_job_arrays(slurm, here):
    search = ["search", "muon", "--space=hidden.lr*=log(0.5,2)", "--trials=2", "--confirm=1", "--seeds=2", "--json"]
    status, shown, said = speedrun(*search, *TOY, "--steps=20", "--fork-at=10", "--out=a", "--slurm", "parallel=3")
    assert status == 0 and [row["n"] for row in json.loads(shown)["confirmed"]] == [2, 2], said
    assert [line.split()[2] for line in said.splitlines() if line.startswith("Slurm has")] == ["1", "2", "4"]


@pytest.mark.long
def test_the_example_trains(slurm, here):
    (here / "run.sh").symlink_to(ROOT / "run.sh")
    one_cpu_node = ["--nodes=1", "--gpus-per-node=0", "--output=said", "--wait"]
    run = [*TOY, "--steps=4", "--device=cpu", "--nproc-per-node=1"]
    done = subprocess.run(["sbatch", *one_cpu_node, ROOT / "examples/slurm.sh", *run], capture_output=True, text=True)
    assert done.returncode == 0 and "Final validation loss" in (here / "said").read_text(), done.stderr
