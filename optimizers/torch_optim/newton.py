"""Newton-Muon and Toner for any model: Muon with powers of the covariance of each matrix's inputs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optimizers.recipe import Group
from optimizers.stage import RecipeError, Stage, check_counts
from optimizers.stages.newton import Newton, Tone, TonedDecay, Toner
from optimizers.torch_optim.groups import Parameters
from optimizers.torch_optim.layouts import sides_of
from optimizers.torch_optim.measuring import ChainOptimizer
from optimizers.torch_optim.methods import SpectralOptimizer
from optimizers.torch_optim.places import Places, is_linear
from optimizers.torch_optim.settings import GroupSetting, check_range

# A block of the covariance is at most this wide: 64 MB, and as much for each factor.
MAX_BLOCK_WIDTH = 4096
# docs/defaults.md has the measurements behind the first.
OUR_SETTINGS = {"period": 8, "beta": 0.5, "ridge": 0.05, "blocks": None, "after_momentum": True}
PAPER_SETTINGS = {"period": 16, "beta": 0.95, "ridge": 0.2, "blocks": "mlp", "after_momentum": False}


def mlp_blocks(parameter: Tensor, places: Places) -> int:
    """For an MLP's second layer that has at least four times the model's width: blocks of that width."""
    layers = [tied[0] for tied in places.values() if tied[0].is_layer_weight and not tied[0].adapter]
    at = next((at for at, place in enumerate(layers) if place.parameter is parameter), None)
    if at is None or (sides := sides_of(layers[at].layer)) is None:
        return 1
    outputs, inputs = sides
    is_second = any(sides_of(place.layer) == (inputs, outputs) for place in layers[max(0, at - 2) : at])
    return inputs // outputs if is_second and inputs >= 4 * outputs and not inputs % outputs else 1


class CovarianceOptimizer(SpectralOptimizer, ChainOptimizer):
    """It takes a module, or parameters and `model=`. A matrix whose inputs cannot be seen gets plain Muon."""

    def __init__(self, params: Parameters, settings: Mapping[str, Any], **options: Any) -> None:
        super().__init__(params, settings, **options)
        matrices = [p for group in self.param_groups if not group["adamw"] for p in group["params"]]
        may_come = self.is_zero_shard or any(p in self.frozen or is_lazy(p) for p in matrices)
        if not self.covariances.meters and not may_come:
            raise RecipeError(f"no layer of this model is routed to {type(self).__name__}, so it would be plain Muon")

    def covariance_settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        check_counts(period=group["period"], blocks=1 if group["blocks"] in (None, "mlp") else group["blocks"])
        check_range("beta", group["beta"], below=1)
        check_range("ridge", group["ridge"])
        return {key: group[key] for key in ("period", "beta", "ridge")}

    def fitted(self, stage: Any, group: Mapping[str, Any], parameter: Tensor, columns: int, places: Places) -> Any:
        if parameter not in places:
            return None
        if group.get("linear_only"):
            in_attention = any(isinstance(place.parent, nn.MultiheadAttention) for place in places[parameter])
            if in_attention or not all(place.is_layer_weight and is_linear(place.layer) for place in places[parameter]):
                return None
        if isinstance(group["blocks"], int):
            return replace(stage, blocks=group["blocks"])
        if (saved := self.state.get(parameter, {}).get("covariance")) is not None:
            return replace(stage, blocks=max(1, columns // saved.size(-1)))
        fewest = mlp_blocks(parameter, places) if group["blocks"] == "mlp" else 1
        counts = (count for count in range(fewest, columns + 1) if not columns % count)
        return replace(stage, blocks=next(count for count in counts if columns <= count * MAX_BLOCK_WIDTH))


class NewtonMuon(CovarianceOptimizer):
    """Newton-Muon (Zhehang Du and Weijie Su): polar(M·P), for the damped inverse P of the inputs' covariance.

    A setting that is None takes our default or, with `paper`, the paper's. There P comes before the momentum.
    With `linear_only`, convolutions, experts and `nn.MultiheadAttention` get plain Muon.
    """

    FORMAT = 2

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.02,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        paper: bool = False,
        period: int | None = None,
        beta: float | None = None,
        ridge: float | None = None,
        blocks: int | str | None = None,
        after_momentum: bool | None = None,
        linear_only: bool = False,
        **options: Any,
    ) -> None:
        given = {"period": period, "beta": beta, "ridge": ridge, "blocks": blocks, "after_momentum": after_momentum}
        settings: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        settings |= {**(PAPER_SETTINGS if paper else OUR_SETTINGS), "linear_only": linear_only}
        super().__init__(params, settings | {key: one for key, one in given.items() if one is not None}, **options)

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        muon = super().matrix_stages(group)
        stages = list(muon.stages)
        stages.insert(1 if group["after_momentum"] else 0, Newton(**self.covariance_settings(group)))
        return Group(stages, muon.lr)

    def migrated(self, group: dict[str, Any]) -> dict[str, Any]:
        """Format 1 had the paper's order and blocks, and measured linear layers only."""
        if group["format"] > 1:
            return group
        return group | {"format": 2, "after_momentum": False, "blocks": group["blocks"] or "mlp", "linear_only": True}


class TonerMuon(CovarianceOptimizer):
    """Toner (Mohamadi, Wen, Wang and Li): polar(M·C^(−1/2))·C^(−1/8), with the weight decay W·C^(−1/4).

    C is the damped covariance of the inputs. As published, `period` is 1 and `beta` is 0.95.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.02,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        period: int = 8,
        beta: float = 0.5,
        ridge: float = 0.001,
        blocks: int | str | None = None,
        **options: Any,
    ) -> None:
        settings: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        settings |= {"period": period, "beta": beta, "ridge": ridge, "blocks": blocks}
        super().__init__(params, settings, **options)

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        muon = super().matrix_stages(group)
        momentum, *polar_and_size, _ = muon.stages
        toner, decay = Toner(**self.covariance_settings(group), stride=1), GroupSetting(group, "weight_decay")
        stages: list[Stage] = [momentum, toner, *polar_and_size, Tone(), TonedDecay(decay)]
        return Group(stages, muon.lr)


@wraps(Toner.__init__, assigned=())  # so that `inspect.signature` still shows the stage's fields
def stage_or_optimizer(kind: type, *arguments: Any, **named: Any) -> Any:
    """`Toner(...)` is a stage of a recipe, and `Toner(model, ...)` is a `TonerMuon`."""
    first = arguments[0] if arguments else named.get("params")
    is_optimizer = kind is Toner and (isinstance(first, nn.Module) or hasattr(first, "__iter__"))
    return TonerMuon(*arguments, **named) if is_optimizer else object.__new__(kind)


# Set here, so that the stage knows nothing of the classes and a run's script holds none of them.
Toner.__new__ = staticmethod(stage_or_optimizer)  # type: ignore[assignment, method-assign]
