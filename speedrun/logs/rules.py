"""The benchmark's sizes, and its tests of significance."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

TARGET = 3.28
SIGMA = 0.0013  # the spread of the benchmark's losses between seeds, as Track 3 takes it
LEAST_MARGIN = 0.004  # Track 3: a one-sided z-test with that σ
LOSS_PER_STEP = 0.0045 / 100
MOST_P = 0.01  # Track 1: a one-sided t-test
# As upstream fixes them. They stand here, apart from the presets, so that an edited preset is not the benchmark.
BENCHMARK_SIZES = {
    "num_layers": 12, "model_dim": 768, "head_dim": 128, "vocab_size": 50304,
    "seq_len": 1024, "batch_sequences": 512, "val_tokens": 10_485_760,
}  # fmt: skip
TRACK_FOLDER = Path("records/track_3_optimization")  # in a clone of modded-nanogpt
BASELINE = TRACK_FOLDER / "train_gpt_simple.py"
OTHER_MODEL = "the model does not give the benchmark's loss and gradients"


def wrong_sizes(settings: Mapping[str, object]) -> list[str]:
    return [
        f"{key} is {settings.get(key)}, not {size}"
        for key, size in BENCHMARK_SIZES.items()
        if settings.get(key) != size
    ]


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation."""
    centre = mean(values)
    if len(values) < 2 or not math.isfinite(centre):
        return None
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) - 1)


def margin(losses: Sequence[float], target: float) -> float:
    """(target − mean)·√n, rounded so that a result exactly on the line passes."""
    return round((target - mean(losses)) * math.sqrt(len(losses)), 12)


def t_tail(t: float, freedom: int) -> float:
    """P(T > t) under Student's distribution."""
    from scipy.special import stdtr  # it takes longer to import than most logs take to judge

    return float(stdtr(freedom, -t))


def t_quantile(tail: float, freedom: int) -> float:
    from scipy.special import stdtrit

    return float(-stdtrit(freedom, tail))


def p_value(losses: Sequence[float], target: float) -> float | None:
    """None where the losses have no spread to test against."""
    deviation = spread(losses)
    return t_tail(margin(losses, target) / deviation, len(losses) - 1) if deviation else None


def passes(losses: Sequence[float], target: float, track: int) -> bool:
    if track == 1:
        return (p := p_value(losses, target)) is not None and p < MOST_P
    return margin(losses, target) >= LEAST_MARGIN


def more_runs(losses: Sequence[float], target: float, track: int) -> int | None:
    """How many more it takes to pass if the mean and the spread hold; None if no number would do."""
    gap, deviation = target - mean(losses), spread(losses)
    if gap <= 1e-12 or (track == 1 and not deviation):
        return None
    if track == 3 or not deviation:
        return max(1, math.ceil(round((LEAST_MARGIN / gap) ** 2, 6)) - len(losses))
    needed = max(len(losses) + 1, int((2.326 * deviation / gap) ** 2))  # the z-test's count is a lower bound
    while needed < 1000 and t_tail(gap * math.sqrt(needed) / deviation, needed - 1) >= MOST_P:
        needed += 1
    return needed - len(losses)


def spare_steps(losses: Sequence[float], target: float) -> int:
    """How many steps a result could drop and still pass, at upstream's rate of loss for each step."""
    return max(0, int((margin(losses, target) - LEAST_MARGIN) / math.sqrt(len(losses)) / LOSS_PER_STEP + 1e-6))


def lead(new: Sequence[float], new_step: int, old: Sequence[float], old_step: int) -> float:
    """(Δloss + 0.0045·Δsteps/100) / sqrt(1/n₁ + 1/n₂), with each Δ the old figure less the new."""
    gain = mean(old) - mean(new) + LOSS_PER_STEP * (old_step - new_step)
    return round(gain / math.sqrt(1 / len(new) + 1 / len(old)), 12)


def mean_and_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """With half the width of the mean's 95% interval."""
    deviation, count = spread(values), len(values)
    return mean(values), None if deviation is None else t_quantile(0.025, count - 1) * deviation / math.sqrt(count)


def unpaired_difference(new: Sequence[float], old: Sequence[float]) -> tuple[float, float | None]:
    """Of new − old, by Welch's interval, with its degrees of freedom rounded down."""
    spreads = [(deviation, len(side)) for side in (new, old) if (deviation := spread(side)) is not None]
    difference, variances = mean(new) - mean(old), [(deviation**2 / count, count) for deviation, count in spreads]
    if len(variances) < 2 or not (total := sum(variance for variance, _ in variances)):
        return difference, None
    freedom = total**2 / sum(variance**2 / (count - 1) for variance, count in variances)
    return difference, t_quantile(0.025, int(freedom + 1e-9)) * math.sqrt(total)


def pooled_difference(new: Sequence[float], old: Sequence[float]) -> tuple[float, float | None]:
    """Of new − old, for runs of one script. They share one spread, so a single run on one side is enough."""
    difference, freedom = mean(new) - mean(old), len(new) + len(old) - 2
    if not freedom or not math.isfinite(difference):
        return difference, None
    variance = sum((len(side) - 1) * (spread(side) or 0) ** 2 for side in (new, old)) / freedom
    return difference, t_quantile(0.025, freedom) * math.sqrt(variance * (1 / len(new) + 1 / len(old)))


def judge(difference: float, interval: float) -> str:
    """Of a difference in loss."""
    return "unclear" if abs(difference) <= interval else "better" if difference < 0 else "worse"


def paired_difference(new: Sequence[float], old: Sequence[float]) -> tuple[float, float | None]:
    """Of new − old over shared seeds."""
    differences = [one - other for one, other in zip(new, old, strict=True)]
    return mean_and_interval(differences) if all(map(math.isfinite, differences)) else (math.nan, None)
