"""Plots of results."""

from xml.etree import ElementTree

import matplotlib
import pytest
from helpers import speedrun
from sample_logs import lines, write_logs


@pytest.mark.parametrize("x", ["steps", "time"])
def test_a_plot_keeps_its_labels_as_text_and_names_failed_runs(tmp_path, x):
    name, diverged = "_a | $x^$ <b> 'q'", lines(3.3, last=250).replace("3.32500", "nan")
    one = write_logs(tmp_path / name, lines(3.27), lines(3.28), diverged, lines(3.29, last=375))
    other = write_logs(tmp_path / "short", lines(3.27, last=125))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert speedrun("plot", one, other, "--x", x, "--out", tmp_path / "p.svg")[0] == 0
    texts = set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert {f"{name} (n = 4, 1 diverged, 1 cut short)", "short (n = 1)", "target 3.28", "The end"} <= texts
