"""The two models, and the sizes of a model, a batch and a validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from speedrun.errors import Refusal


@dataclass(frozen=True, kw_only=True)
class Preset:
    num_layers: int
    model_dim: int
    head_dim: int
    seq_len: int
    batch_sequences: int  # in a step, over all ranks
    micro_batch: int  # sequences in one forward pass
    steps: int | None  # None for the recipe's own
    val_tokens: int
    val_every: int
    val_every_late: int  # in the last tenth of the run

    @property
    def batch_tokens(self) -> int:
        return self.batch_sequences * self.seq_len


def check_ranks(sequences: int, ranks: int) -> None:
    if sequences % ranks:
        fits = ", ".join(str(count) for count in range(1, sequences + 1) if sequences % count == 0)
        raise Refusal(f"{ranks} ranks do not divide the {sequences} sequences in a batch. Use one of {fits}.")


BENCHMARK, PROXY, NODE_GPUS = "track3", "proxy", 8

PRESETS = {
    BENCHMARK: Preset(
        num_layers=12, model_dim=768, head_dim=128, seq_len=1024, batch_sequences=512, micro_batch=64,
        steps=None, val_tokens=10_485_760, val_every=125, val_every_late=25,
    ),
    "small": Preset(
        num_layers=6, model_dim=384, head_dim=128, seq_len=512, batch_sequences=128, micro_batch=32,
        steps=2000, val_tokens=1_048_576, val_every=125, val_every_late=25,
    ),
    "tiny": Preset(
        num_layers=3, model_dim=96, head_dim=32, seq_len=64, batch_sequences=32, micro_batch=16,
        steps=300, val_tokens=32_768, val_every=50, val_every_late=25,
    ),
    PROXY: Preset(  # its steps are those up to the scored one
        num_layers=2, model_dim=48, head_dim=24, seq_len=32, batch_sequences=96, micro_batch=96,
        steps=600, val_tokens=129_024, val_every=300, val_every_late=300,
    ),
}  # fmt: skip


# The field of a preset that each option sets.
SIZE_OPTIONS = {
    "layers": "num_layers", "width": "model_dim", "head_dim": "head_dim", "seq_len": "seq_len",
    "batch": "batch_sequences", "val_every": "val_every",
}  # fmt: skip
MOST_LAYERS, MOST_HIDDEN_WEIGHTS, MOST_BATCH_TOKENS = 256, 2 * 10**9, 2**23


def resized(preset: Preset, options: Mapping[str, Any]) -> Preset:
    """With the sizes that the options give. Validation takes whole batches."""
    given = {field: options[option] for option, field in SIZE_OPTIONS.items() if options.get(option)}
    if "val_every" in given:
        given["val_every_late"] = given["val_every"]
    new = replace(preset, **given)
    if new.head_dim % 4:
        raise Refusal(f"--head-dim must be a multiple of 4, not {new.head_dim}.")
    if new.model_dim % new.head_dim:
        raise Refusal(
            f"heads of {new.head_dim} do not divide a width of {new.model_dim}. Change --width or --head-dim."
        )
    if new.num_layers > MOST_LAYERS or 12 * new.num_layers * new.model_dim**2 > MOST_HIDDEN_WEIGHTS:
        raise Refusal(
            f"a model may have up to {MOST_LAYERS} layers and {MOST_HIDDEN_WEIGHTS:,} hidden weights. "
            "Lower --layers or --width."
        )
    if new.batch_tokens > MOST_BATCH_TOKENS:
        raise Refusal(
            f"a batch may have up to {MOST_BATCH_TOKENS:,} tokens, not {new.batch_tokens:,}. "
            "--batch counts sequences. Lower it, or --seq-len."
        )
    val_tokens = max(1, preset.val_tokens // new.batch_tokens) * new.batch_tokens
    micro_batch = max(1, preset.micro_batch * preset.seq_len // new.seq_len)
    return replace(new, val_tokens=val_tokens, micro_batch=micro_batch)


class Architecture(NamedTuple):
    """A model's class, and what its own benchmark fixes."""

    module: str
    name: str
    vocab_size: int  # for GPT-2's tokens
    head_dim: int
    val_every: int | None = None
    takes_mean_loss: bool = False  # the optimizer gets the gradient of the mean loss, not of the sum


BENCHMARK_GPT = Architecture("train_gpt", "GPT", vocab_size=50304, head_dim=128)
OLDER_GPT = Architecture("older_gpt", "OlderGPT", vocab_size=50257, head_dim=64, val_every=100, takes_mean_loss=True)


def architecture_of(recipe: Any) -> Architecture:
    return OLDER_GPT if recipe.older_model else BENCHMARK_GPT
