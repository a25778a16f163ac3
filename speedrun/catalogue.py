"""The data and the vocabularies that the commands know by name."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # train_gpt.py is here, in a clone and in an installed package
TEXT_FORMATS = ("text", "jsonl", "csv", "parquet")
FINEWEB_FOLDER = Path("data/fineweb10B")
FINEWEB_TRAIN_SHARDS = 103


@dataclass(frozen=True)
class Vocabulary:
    end_of_text: int  # the last token; it starts each document
    padded_size: int  # the model's, rounded up for fast products


VOCABULARIES = {"gpt2": Vocabulary(50256, 50304), "bytes": Vocabulary(256, 320)}
