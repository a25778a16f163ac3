"""Our trainer and the baseline behind one interface, on made-up text that needs no download."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

import train_gpt
from benchmarks.baseline import Baseline
from optimizers import load_recipe
from speedrun.data.sources import MadeUpText
from speedrun.presets import BENCHMARK, PRESETS
from speedrun.run.config import Config
from speedrun.run.machine import choose_attention

MicroBatches: TypeAlias = list[tuple[Tensor, Tensor]]

BASELINE_RECIPES = ("muon", "contra-soft", "soap-muon", "frontier")
VOCABULARY = {BENCHMARK: 50304, "small": 50304, "tiny": 320, "toy": 64}
TOY = {"num_layers": 2, "model_dim": 32, "head_dim": 16, "seq_len": 16, "batch_sequences": 16, "micro_batch": 8}


def made_up_config(recipe: str, size: str, device: str, compiled: bool, **changes: Any) -> Config:
    """A run of a preset, or of the still smaller `toy`, in the dtypes that the trainer takes on this device."""
    preset = replace(PRESETS["tiny"], **TOY) if size == "toy" else PRESETS[size]
    settings: dict[str, Any] = asdict(preset) | {"steps": load_recipe(recipe).steps, "bf16": device != "cpu", "seed": 0}
    settings |= {"val_tokens": preset.batch_tokens, "vocab_size": VOCABULARY[size]} | changes
    data = MadeUpText(VOCABULARY[size], 8 * preset.batch_tokens)
    return Config(
        **settings,
        recipe=load_recipe(recipe),
        recipe_name=recipe,
        preset=size,
        data=data,
        device=device,
        compiled=compiled,
    )


def batches_of(config: Config, device: torch.device) -> Iterator[MicroBatches]:
    places = train_gpt.batch_places(config.data.open_shards(), config)
    return (train_gpt.read_batch(shard, start, config, device) for shard, start in places)


class Ours:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.model, self.optimizer = train_gpt.set_up(config, device)
        self.attention = "torch's choice"
        if device.type == "cuda":
            self.attention = choose_attention(self.model, self.optimizer, config, device)

    def backpropagate(self, batch: MicroBatches) -> Tensor:
        return train_gpt.backpropagate(self.model, batch, self.config)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def skip_to(self, t: int) -> None:
        self.finish()
        self.optimizer.t = t
        self.optimizer.zero_grad()  # which arms the measurements of that step

    def finish(self) -> None:
        self.optimizer.finish_step()


def baseline_for(config: Config, device: torch.device) -> Baseline:
    """From the same initial weights as ours. Its attention is what torch chooses, as in upstream's baseline."""
    torch.manual_seed(config.seed)
    model: Any = train_gpt.build_model(
        config.recipe, config.vocab_size, config.num_layers, config.model_dim, config.head_dim
    )
    model.to(device)
    if config.bf16:
        model.use_bf16()
    return Baseline(config.recipe_name, model, config.head_dim, config.bf16, config.compiled)


Contender: TypeAlias = Ours | Baseline
