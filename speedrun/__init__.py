"""All that surrounds a run: its options, data, machine, log and launcher. Importing this does not import torch."""

from pathlib import Path

# A checkpoint goes on under other code only if this has changed, so raise it with any change to what a script holds.
RELEASE = "0.8.0"
ROOT = Path(__file__).resolve().parents[1]  # train_gpt.py is here, in a clone and in an installed package
