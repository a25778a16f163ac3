"""What the parts share: the device, the sizes, and the figures that they find."""

from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.contenders import made_up_config
from speedrun.run.config import Config


@dataclass
class Bench:
    """Where a part runs. On a CPU the bf16 path is taken too, at a toy size."""

    device: torch.device
    size: str
    compiled: bool
    micro_batch: int | None
    has_numbers: bool = True  # the null GPU has none
    figures: dict[str, Any] = field(default_factory=dict)

    def require(self, holds: bool, otherwise: str) -> None:
        """A check that needs real numbers."""
        assert holds or not self.has_numbers, otherwise

    def as_close(self, what: str, ours: float, plain: float, slack: float = 0) -> str:
        line = f"{what}: ours is off by {ours:.1e}, and plain bf16 by {plain:.1e}"
        self.require(ours <= 1.5 * plain + slack, line)
        return line

    def config(self, recipe: str = "muon", **changes: Any) -> Config:
        changes |= {"micro_batch": self.micro_batch} if self.micro_batch else {}
        return made_up_config(recipe, self.size, self.device.type, self.compiled, bf16=True, **changes)

    def short_config(self, recipe: str = "muon", **changes: Any) -> Config:
        """The real shapes, but two layers and one micro-batch."""
        tokens = self.config().micro_batch * self.config().seq_len
        return self.config(
            recipe, num_layers=2, batch_sequences=self.config().micro_batch, val_tokens=tokens, **changes
        )
