"""`python data/cached_fineweb10B.py N`: fetch the first N training shards, and the validation shard."""

import sys
from pathlib import Path

from speedrun.cli import run_speedrun

run_speedrun(["data", "fetch", "--out", str(Path(__file__).parent / "fineweb10B"), *sys.argv[1:]])
