"""The figures of `bench` and `gpu-report` as text."""

from collections.abc import Mapping
from typing import Any

import torch

STEP_GOALS = {"muon": 1.5, "contra-soft": 1.8, "soap-muon": 2.5, "frontier": 2.5, "frontier-late": 2.5}
COUNTED = {
    "model_flops": ("model, TFLOP", 1e-12, ".1f"),
    "optimizer_flops": ("optimizer, GFLOP", 1e-9, ".0f"),
    "peak_bytes": ("uncompiled peak, GB", 1e-9, ".1f"),
    "collectives": ("collectives", 1, ".0f"),
    "sent_bytes": ("sent, MB", 1e-6, ".0f"),
    "hidden_share": ("of that hidden, %", 100, ".0f"),
    "busiest_over_mean": ("busiest optimizer / mean", 1, ".2f"),
}


def hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}; torch {torch.__version__}"


def shown(spread: Mapping[str, float], form: str) -> str:
    return f"{spread['median']:{form}} ({spread['low']:{form}} to {spread['high']:{form}})"


def timing_lines(recipe: str, found: Mapping[str, Any]) -> list[str]:
    """Medians over the rounds, with their range. The goals are for an H100."""
    if "extra" in found:
        return [f"Newton-Muon over Muon, in a period: {shown(found['extra'], '+.1%')}; goal on an H100: under 1%"]
    lines = [
        f"{recipe + ' ' + key + ':':<23} baseline {shown(found[key]['baseline_ms'], '.1f')} ms, "
        f"ours {shown(found[key]['ours_ms'], '.1f')} ms, ratio {shown(found[key]['ratio'], '.2f')}; "
        f"goal on an H100: {goal}"
        for key, goal in (("step", STEP_GOALS[recipe]), ("optimizer", 3))
    ]
    if peak := found.get("peak_bytes"):
        sizes = f"baseline {peak['baseline'] / 1e9:.1f} GB, ours {peak['ours'] / 1e9:.1f} GB"
        lines.append(f"{recipe + ' memory:':<23} {sizes}, share {peak['ours'] / peak['baseline']:.2f}")
    return lines


def count_lines(recipe: str, found: Mapping[str, Any]) -> list[str]:
    lines = [f"{recipe + ', baseline → ours':<30}" + "".join(f"{'ranks: ' + ranks:>18}" for ranks in found)]
    for key, (label, unit, form) in COUNTED.items():
        cells = (
            " → ".join(f"{side[key] * unit:{form}}" for side in pair.values() if key in side) for pair in found.values()
        )
        lines.append(f"  {label:<28}" + "".join(f"{cell:>18}" for cell in cells))
    return lines
