"""The command that prints text. It needs the model, so like training it runs in a process of its own."""

import subprocess
import sys
from argparse import Namespace

from speedrun.catalogue import ROOT


def sample(options: Namespace) -> int:
    return subprocess.run([sys.executable, ROOT / "sample_gpt.py", *options.arguments], check=False).returncode
