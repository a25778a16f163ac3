"""`python data/cached_fineweb10B.py N`: fetch the first N training shards, and the validation shard."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

folder = Path(__file__).resolve().parent
arguments = ["data", "fetch", "--out", str(folder / "fineweb10B"), *sys.argv[1:]]
if sys.version_info < (3, 11) or not all(map(find_spec, ("huggingface_hub", "numpy", "tqdm"))):
    os.execv(folder.parent / "run.sh", ["run.sh", *arguments])  # which has them

sys.path.insert(0, str(folder.parent))
from speedrun.cli import run_speedrun  # noqa: E402

run_speedrun(arguments)
