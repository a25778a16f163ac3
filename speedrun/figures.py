"""What all the pictures share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from speedrun.refusal import Refusal

STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


def save_figure(figure: Figure, out: Path) -> None:
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise Refusal(f"{out} must end in the name of a picture format, such as .png, .svg or .pdf.")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=130)
