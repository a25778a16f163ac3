"""Start a run from another run's checkpoint. Its settings, stages and length may differ from that run's."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optimizers import RecipeError, State, TorchOptimizer
from optimizers.engine.instance_state import check_instance_state, is_instance_key, save_instance
from optimizers.engine.optimizer import Engine, initial_state
from optimizers.engine.saving import STATE_FORMAT, scatter_state
from optimizers.stages.wrapper import is_wrapper
from speedrun.disk import text_checksum
from speedrun.errors import Refusal
from speedrun.logs.reading import FORKED, NOT_THE_BENCHMARK
from speedrun.run.checkpoints import DATA_CHECKSUM, PATTERNS, load_tensors, running_checksums, stages_of
from speedrun.run.config import Config

# The model, and the place in the data that a step stands for.
SHARED_SETTINGS = ("vocab_size", "num_layers", "model_dim", "head_dim", "seq_len", "batch_sequences", "bf16")


def check_fork_step(step: int, config: Config) -> None:
    if step > config.scored_step:
        end = "its end" if config.scored_step == config.steps else "its scored step"
        raise Refusal(
            f"a fork after step {step} is beyond {end}: {config.recipe_name} is scored at {config.scored_step}."
        )


def plain_name(name: str) -> str:
    return name.rstrip("_")  # a script adds one to a name of ours that the recipe file uses too


class Fork:
    """A checkpoint, and a run that can go on from it."""

    def __init__(self, path: Path, config: Config, verify: bool = True) -> None:
        if not path.is_file():
            raise Refusal(f"{path} is not a file. Give one checkpoint, such as DIR/kept-step-000250.pt.")
        self.path, self.config, self.saved = path, config, load_tensors(path, "checkpoint", verify=verify)
        self.step, self.identity = self.saved["step"], self.saved["run"].get("identity", {})
        if PATTERNS not in self.identity:
            raise Refusal(f"{path} does not say which stages its run had, so no run can be forked from it.")
        for key in SHARED_SETTINGS:
            if (was := self.identity[key]) != (now := getattr(config, key)):
                raise Refusal(f"a fork keeps the model and the batch, but {key} is {was} in {path} and {now} here.")
        check_fork_step(self.step, config)

    def checksum(self) -> str:
        with zipfile.ZipFile(self.path) as archive:
            return f"step {self.step}, {text_checksum(repr([member.CRC for member in archive.infolist()]))}"

    def departure(self) -> str:
        """In place of the run's own line."""
        reasons = [f"{FORKED} {self.step} from a run of {self.identity['recipe']}"]
        if self.identity.get(DATA_CHECKSUM) and self.identity[DATA_CHECKSUM] not in running_checksums(self.config):
            reasons.append("that run had other shards, or more of them")
        own = self.config.departure().partition(": ")[2].removesuffix(".")
        return f"{NOT_THE_BENCHMARK}: {'; '.join(filter(None, [*reasons, own]))}."

    def load(self, model: nn.Module, optimizer: Engine) -> list[str]:
        """A stage keeps its state if that run had it on the same parameter. It names those that start afresh."""
        if model.state_dict().keys() != self.saved["model"].keys():
            raise Refusal(f"{self.path} is of another model than {self.config.recipe_name} trains.")
        model.load_state_dict(self.saved["model"])
        state: dict[str, dict[str, Any]] = {name: {} for name in optimizer.parameters}
        fresh = set()
        for name, parameter in optimizer.parameters.items():
            weight, stored = torch.atleast_2d(parameter.detach())[None], self.saved["optimizer"]["state"].get(name, {})
            earlier = [plain_name(one) for one in stages_of(name, self.identity)]
            stage: Any
            for stage in optimizer.recipe.group_of(name).stages:
                kind, outline = plain_name(type(stage).__name__), initial_state([stage], weight.to("meta"))
                if is_wrapper(stage):
                    kept = kept_instance_state(name, stored, stage, parameter)
                    state[name] |= kept or save_instance(stage.new_torch_instance(parameter.detach(), lr=1))
                    fresh |= set() if kept else {stage.optimizer.__name__}
                elif kind in earlier and has_shapes(stored, outline):
                    state[name] |= {key: stored[key] for key in outline}
                elif outline:
                    state[name] |= {key: value[0].cpu() for key, value in initial_state([stage], weight).items()}
                    fresh.add(kind)
        scatter_state(optimizer, {"format": STATE_FORMAT, "t": self.step, "steps": optimizer.steps, "state": state})
        return sorted(fresh)


def kept_instance_state(name: str, stored: State, stage: TorchOptimizer, parameter: Tensor) -> State:
    """Empty unless the checkpoint's run had the same class of torch.optim."""
    try:
        check_instance_state(name, stored, stage, parameter)
    except RecipeError:
        return {}
    return {key: value for key, value in stored.items() if is_instance_key(key)}


def has_shapes(stored: Mapping[str, Any], outline: Mapping[str, Any]) -> bool:
    return all(key in stored and stored[key].shape == value.shape[1:] for key, value in outline.items())
