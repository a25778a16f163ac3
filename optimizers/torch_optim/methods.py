"""Muon and its relatives. Each class is one spectral stage; `SpectralOptimizer` lists the options that they share."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optimizers.recipe import Group
from optimizers.schedules import Clock, Ramp, Schedule
from optimizers.stage import RecipeError, Stage, check_choice, check_counts
from optimizers.stages.moments import Momentum, Nesterov
from optimizers.stages.newton_schulz import NS5, NS12, Iteration
from optimizers.stages.sizes import Aspect, Decay, RootWidth, Scale
from optimizers.stages.spectral import Curve, IteratedPower, Mixture, Power, fit_weights, misfit, power_weights
from optimizers.torch_optim.groups import Parameters
from optimizers.torch_optim.optimizer import MatrixOptimizer
from optimizers.torch_optim.settings import GroupSetting, check_range

DEFAULT_POWER = 0.1
MISFIT_TO_WARN_OF = 0.01
SIZES: dict[str | None, list[Stage]] = {
    None: [Aspect()],
    "original": [Aspect()],
    "match_rms_adamw": [RootWidth(), Scale(0.2)],
}


def check_fraction(name: str, value: float) -> None:
    if not 0 < value <= 1:
        raise RecipeError(f"{name} must be above 0 and at most 1, not {value!r}")


def iteration_of(group: Mapping[str, Any]) -> Iteration:
    check_counts(ns_steps=group["ns_steps"])
    if len(group["ns_coefficients"]) != 3:
        raise RecipeError(f"ns_coefficients must be three numbers, not {group['ns_coefficients']!r}")
    a, b, c = map(float, group["ns_coefficients"])
    return Iteration(a, b, c, group["ns_steps"])


def mixture(group: Mapping[str, Any], **terms: Any) -> Mixture:
    return Mixture(iteration=iteration_of(group), eps=group["eps"], **terms)


class SpectralOptimizer(MatrixOptimizer):
    """W ← (1 − lr·weight_decay)·W − lr·size·spectrum(momentum(G)), for each matrix that a parameter holds."""

    def __init__(
        self,
        params: Parameters,
        settings: Mapping[str, Any],
        *,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (NS12.a, NS12.b, NS12.c),
        ns_steps: int = NS12.count,
        eps: float = 0.0,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        shared = {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
        settings = {**shared, "adjust_lr_fn": adjust_lr_fn, **settings}
        self.matrix_stages({**settings, "step": 0})  # even if no group has a matrix
        super().__init__(params, settings, **options)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        return mixture(group)

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        for key in ("weight_decay", "eps"):
            check_range(key, group[key])
        check_range("momentum", group["momentum"], below=1)
        if group["adjust_lr_fn"] not in SIZES:
            raise RecipeError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {group['adjust_lr_fn']!r}")
        momentum = (Nesterov if group["nesterov"] else Momentum)(GroupSetting(group, "momentum"))
        stages = [momentum, self.spectrum(group), *SIZES[group["adjust_lr_fn"]]]
        return Group([*stages, Decay(GroupSetting(group, "weight_decay"))], GroupSetting(group, "lr"))


class Muon(SpectralOptimizer):
    """Muon (Keller Jordan and others), with the arguments and defaults of `torch.optim.Muon`."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (NS5.a, NS5.b, NS5.c),
        eps: float = 1e-7,
        ns_steps: int = NS5.count,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, settings, adjust_lr_fn=adjust_lr_fn, **options)


class ContraMuon(SpectralOptimizer):
    """Contra-Muon (Nilin): (1 + contra)·polar(M) − contra·M/σ₁. The records' 0.2 is contra = 0.25 here."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        contra: float = 0.25,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "contra": contra}
        super().__init__(params, settings, **options)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        if group["contra"] or not group["step"]:  # a scheduler may have faded it to 0
            check_fraction("contra", group["contra"])
        return mixture(group, contra=GroupSetting(group, "contra"))


def soft_settings(
    power: float | None, weights: Sequence[float] | None, curve: Curve | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """A curve is fitted here and now, so that the groups hold plain numbers and load with `weights_only`."""
    if sum(given is not None for given in (power, weights, curve)) > 1:
        raise RecipeError("give one of power, weights and curve")
    if curve is not None:
        iteration = iteration_of({"ns_coefficients": (NS12.a, NS12.b, NS12.c), "ns_steps": NS12.count, **options})
        weights = fit_weights(curve, iteration)
        if (error := misfit(weights, curve, iteration)) > MISFIT_TO_WARN_OF:
            warnings.warn(f"the nearest mean of the iterates is up to {error:.3f} off this curve", stacklevel=3)
    if weights is not None:
        return {"power": None, "weights": tuple(map(float, weights))}
    return {"power": DEFAULT_POWER if power is None else power, "weights": None}


def soft_weights(group: Mapping[str, Any]) -> tuple[float, ...]:
    if group["weights"] is None:
        return power_weights(group["power"], iteration_of(group))
    if group["power"] not in (None, DEFAULT_POWER):
        raise RecipeError("a group has both power and weights; set one of them to None")
    iteration_of(group).check_weights(weights := tuple(group["weights"]))
    if not all(abs(weight) < float("inf") for weight in weights):
        raise RecipeError(f"weights must be finite, not {weights}")
    return weights


class SoftMuon(SpectralOptimizer):
    """Soft-Muon (Nilin): Σ wₖXₖ from X₀ = M/σ₁. The weights are given, or fitted to σ^power or to another curve."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        power: float | None = None,
        weights: Sequence[float] | None = None,
        curve: Curve | None = None,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, settings | soft_settings(power, weights, curve, options), **options)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        return mixture(group, weights=soft_weights(group))


@dataclass(frozen=True)
class RampedSetting(Schedule):
    """A group's setting, times a ramp over the fraction of its `steps` that is done."""

    setting: GroupSetting
    ramp: Ramp

    def at(self, clock: Clock) -> float:
        return self.setting.at(clock) * self.ramp.at(Clock(clock.t, self.setting.group["steps"], 1))


class ContraSoftMuon(SpectralOptimizer):
    """Nilin's schedule over `steps` steps: Contra-Muon fades into Muon, which then blends into Soft-Muon.

    The blend rises from `soft_from` of the run, and reaches `soft` at `soft_by`. Record 20 stops it at 0.8.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        steps: int,
        contra: float = 0.25,
        contra_until: float = 0.66,
        soft: float = 1.0,
        soft_from: float = 0.82,
        soft_by: float = 0.96,
        power: float | None = None,
        weights: Sequence[float] | None = None,
        curve: Curve | None = None,
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "steps": steps, "contra": contra}
        settings |= {"contra_until": contra_until, "soft": soft, "soft_from": soft_from, "soft_by": soft_by}
        super().__init__(params, settings | soft_settings(power, weights, curve, options), **options)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        check_counts(steps=group["steps"])
        for key in ("contra", "contra_until", "soft", "soft_by"):
            check_fraction(key, group[key])
        if not 0 <= group["soft_from"] < group["soft_by"]:
            raise RecipeError(f"soft_from must be at least 0 and below soft_by, not {group['soft_from']!r}")
        contra = RampedSetting(GroupSetting(group, "contra"), Ramp(1, 0, end=group["contra_until"]))
        soft = RampedSetting(GroupSetting(group, "soft"), Ramp(0, 1, start=group["soft_from"], end=group["soft_by"]))
        return mixture(group, contra=contra, soft=soft, weights=soft_weights(group))


class HTMuon(SpectralOptimizer):
    """HTMuon (Tianyu Pang and others): U·diag(σ^power)·Vᵀ, exactly ("svd") or by iterated square roots ("ns")."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        power: float = 0.125,
        method: str = "svd",
        **options: Any,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "power": power, "method": method}
        super().__init__(params, settings, **options)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        check_choice("method", group["method"], ("svd", "ns"))
        if not 0 < (power := group["power"]) < 1:
            raise RecipeError(f"power must be above 0 and below 1, not {power!r}")
        return Power(power) if group["method"] == "svd" else IteratedPower(power, iteration=iteration_of(group))
