"""The command that prints text. It needs the model, so like training it runs in a process of its own."""

import subprocess
import sys
from argparse import Namespace
from importlib.util import find_spec


def sample(options: Namespace) -> int:
    sampler = find_spec("sample_gpt")
    assert sampler is not None and sampler.origin is not None, "sample_gpt.py is installed beside this package"
    return subprocess.run([sys.executable, sampler.origin, *options.arguments], check=False).returncode
