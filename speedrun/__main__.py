import sys
from pathlib import Path

# `python -m` puts the working directory first. Every attempt and record holds a train_gpt.py that is not ours.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from speedrun.cli import run_speedrun

run_speedrun()
