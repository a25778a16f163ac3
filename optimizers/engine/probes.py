"""Take from the model what stages need besides gradients."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from torch import Tensor, nn

from optimizers.recipe import Group
from optimizers.stage import Measurement

Measured: TypeAlias = dict[Measurement, Mapping[str, Tensor]]


class Probes:
    """One probe for each distinct measurement. They are armed only for the steps on which they are due."""

    def __init__(self, model: nn.Module, groups: dict[str, Group]) -> None:
        self.names = list(groups)
        wanted: dict[Measurement, list[str]] = {}
        for name, group in groups.items():
            for stage in group.stages:
                if (measurement := stage.measurement()) is not None:
                    wanted.setdefault(measurement, []).append(name)
        layers = dict(model.named_modules())
        self.installed = {measurement: measurement.install(layers, names) for measurement, names in wanted.items()}

    def arm(self, t: int) -> None:
        for measurement, probe in self.installed.items():
            probe.arm(measurement.due(t))

    def collect(self, t: int, live: Tensor) -> Measured:
        due = [measurement for measurement in self.installed if measurement.due(t)]
        if not due:
            return {}
        trained = {name for name, is_live in zip(self.names, live.tolist(), strict=True) if is_live}
        return {measurement: self.installed[measurement].collect(trained) for measurement in due} if trained else {}

    def rehearse(self, backward: Callable[[], object], forget: Callable[[], None], steps: Iterable[int]) -> None:
        """Make the passes once for each set of probes that these steps arm."""
        examples = {tuple(measurement.due(t) for measurement in self.installed): t for t in steps}
        for t in examples.values():
            self.arm(t)
            backward()
            forget()
