"""The report, on a CPU."""

import json
import sys

import pytest
from helpers import run


@pytest.mark.long
def test_a_part_of_the_report_that_fails_does_not_end_it(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--device=cpu", "--out", tmp_path, "--only"]
    done = run(*command, "iteration", "train-adamw", "classes", "--micro-batch=99999")
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert {name: part["status"] for name, part in parts.items()} == {
        "iteration": "passed",
        "classes": "passed",
        "train-adamw": "FAILED",
    }
    assert done.returncode == 1 and "train-adamw: FAILED" in (tmp_path / "report.txt").read_text()
