"""The counts at the benchmark's size."""

import pytest

from benchmarks.counts import count_step


def test_on_eight_ranks_the_counts_meet_their_goals():
    plain, ours = (count_step(is_ours, "muon", 8) for is_ours in (False, True))
    assert ours["model_flops"] == plain["model_flops"] + 2 * 8 * 50304 * 65536  # the columns that give the head's bias
    assert ours["optimizer_flops"] < 0.8 * plain["optimizer_flops"]
    assert ours["sent_bytes"] < 0.8 * plain["sent_bytes"] and ours["hidden_share"] > 0.6
    assert ours["peak_bytes"] < 0.4 * plain["peak_bytes"]


def test_the_products_of_a_refresh_are_counted():
    assert round(count_step(True, "soap-muon", 8)["optimizer_flops"] / 1e9) == 800


@pytest.mark.long
def test_the_late_phase_of_frontier_is_counted_with_its_further_rounds():
    early, late = (count_step(True, name, 8)["optimizer_flops"] for name in ("frontier", "frontier-late"))
    assert late - early > 2 * 4 * 3 * 2 * 3072**3  # two more rounds of four products, for three large matrices
