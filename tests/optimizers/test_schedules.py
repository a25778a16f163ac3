"""Schedules in a run of another length."""

import pytest

from optimizers import Clock, Ramp, Span, Warmup, load_recipe
from optimizers.settings import list_entries


@pytest.mark.parametrize("steps", [10, 33, 300, 9000])
@pytest.mark.parametrize("name", ["soap-muon", "frontier"])
def test_every_phase_takes_place_in_a_run_of_another_length(name, steps):
    recipe = load_recipe(name)
    spans = {entry.value for entry in list_entries(recipe) if isinstance(entry.value, Span)}
    assert spans
    for span in spans:
        values = [span.at(Clock(t, steps, recipe.steps)) for t in range(steps)]
        share = (min(span.end or recipe.steps, recipe.steps) - span.start) / recipe.steps
        assert 0 < sum(values) < steps and abs(sum(values) - share * steps) <= 1


def test_milestones_move_in_proportion():
    ramp, warmup = Ramp(1, 3, start=100, end=300), Warmup(1, steps=200)
    assert [ramp.at(Clock(t, 40, 400)) for t in (0, 10, 20, 30, 39)] == [1, 1, 2, 3, 3]
    assert [warmup.at(Clock(t, 40, 400)) for t in (0, 9, 19, 39)] == [0.05, 0.5, 1, 1]
