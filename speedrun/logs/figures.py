"""The file beside a log, with what the stages report and the statistics of the matrices. A line is one validation."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from speedrun.errors import Refusal

FIGURES_FORMAT, FIGURES_SUFFIX = 1, ".figures.jsonl"


def figures_file(log: Path) -> Path:
    return log.with_suffix(FIGURES_SUFFIX)


def figures_line(step: int, figures: Mapping[str, float]) -> str:
    finite = {name: float(f"{value:.6g}") if math.isfinite(value) else None for name, value in figures.items()}
    return json.dumps({"format": FIGURES_FORMAT, "step": step, "figures": finite}) + "\n"


def read_figures(log: Path) -> dict[int, dict[str, float]]:
    """By step. A last line that a crash has cut short is left out."""
    if not (path := figures_file(log)).exists():
        return {}
    lines, found = [line for line in path.read_bytes().splitlines(keepends=True) if line.strip()], {}
    for number, line in enumerate(lines, start=1):
        try:
            if (saved := json.loads(line))["format"] != FIGURES_FORMAT:
                raise Refusal(f"{path} has format {saved['format']!r}; this release reads format {FIGURES_FORMAT}.")
            figures = saved["figures"].items()
            found[int(saved["step"])] = {name: math.inf if one is None else float(one) for name, one in figures}
        except (ValueError, KeyError, TypeError, AttributeError):
            if line.endswith(b"\n"):
                raise Refusal(f"line {number} of {path} is not as a run wrote it.") from None
    return found
