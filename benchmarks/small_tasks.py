"""Our GPT and five models of `transformers`, each with a task on real data that one core trains in seconds."""

import gzip
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
import transformers as hf
from torch import Tensor, nn

from train_gpt import build_model

Batch: TypeAlias = dict[str, Tensor]

BATCH, WINDOW, MASK, VOCABULARY = 32, 32, 256, 257
MOST_BYTES = 8_000_000
SIZES: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def read_text(path: Path) -> Tensor:
    """The bytes of a file of JSON lines, compressed with xz, in which each line has a `text`."""
    with lzma.open(path) as file:
        text = "".join(json.loads(line)["text"] for line in file.readlines(MOST_BYTES))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def read_images(folder: Path) -> Tensor:
    """Fashion-MNIST's training set. Each row is a label and then 28×28 pixels."""
    parts = []
    for name, header in (("labels-idx1", 8), ("images-idx3", 16)):
        raw = gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes())
        parts.append(torch.frombuffer(bytearray(raw[header:]), dtype=torch.uint8).view(60_000, -1))
    return torch.cat(parts, dim=1)


def windows(text: Tensor, generator: torch.Generator) -> Tensor:
    return text.unfold(0, WINDOW, 1)[torch.randint(len(text) - WINDOW, (BATCH,), generator=generator)].long()


def next_bytes(text: Tensor, generator: torch.Generator) -> Batch:
    return dict.fromkeys(("input_ids", "labels"), windows(text, generator))


def masked_bytes(text: Tensor, generator: torch.Generator) -> Batch:
    tokens = windows(text, generator)
    is_hidden = torch.rand(tokens.shape, generator=generator) < 0.15
    return {"input_ids": tokens.where(~is_hidden, MASK), "labels": tokens.where(is_hidden, -100)}


def second_halves(text: Tensor, generator: torch.Generator) -> Batch:
    first, second = windows(text, generator).chunk(2, dim=1)
    return {"input_ids": first, "labels": second.contiguous()}


def labelled_images(images: Tensor, generator: torch.Generator) -> Batch:
    rows = images[torch.randint(len(images), (BATCH,), generator=generator)]
    return {"pixel_values": rows[:, 1:].view(-1, 1, 28, 28) / 128 - 1, "labels": rows[:, 0].long()}


class OurGpt(nn.Module):
    """The benchmark's model, called as those of `transformers` are."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.gpt = build_model("muon", VOCABULARY, **sizes)

    def forward(self, input_ids: Tensor, labels: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=self.gpt(input_ids[:, :-1], labels[:, 1:].contiguous()) / labels[:, 1:].numel())


@dataclass(frozen=True)
class Task:
    model: Any
    config: Callable[[], Any]
    batch: Callable[[Tensor, torch.Generator], Batch]

    def build(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.model(self.config())


BERT = {"vocab_size": VOCABULARY, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, **SIZES}
T5: dict[str, Any] = {"d_model": 64, "d_ff": 256, "d_kv": 16, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
T5 |= {"decoder_start_token_id": 0}
IMAGES: dict[str, Any] = {"num_channels": 1, "num_labels": 10}
RESNET: dict[str, Any] = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
TASKS = {
    "gpt": Task(OurGpt, partial(dict, num_layers=2, model_dim=64, head_dim=32), next_bytes),
    "llama": Task(hf.LlamaForCausalLM, partial(hf.LlamaConfig, vocab_size=VOCABULARY, **SIZES), next_bytes),
    "bert": Task(hf.BertForMaskedLM, partial(hf.BertConfig, max_position_embeddings=WINDOW, **BERT), masked_bytes),
    "t5": Task(
        hf.T5ForConditionalGeneration,
        partial(hf.T5Config, vocab_size=VOCABULARY, **T5),
        second_halves,
    ),
    "vit": Task(
        hf.ViTForImageClassification,
        partial(hf.ViTConfig, image_size=28, patch_size=7, **IMAGES, **SIZES),
        labelled_images,
    ),
    "resnet": Task(hf.ResNetForImageClassification, partial(hf.ResNetConfig, **IMAGES, **RESNET), labelled_images),
}
