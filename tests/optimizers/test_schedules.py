"""Schedules in a run of another length."""

import pytest

from optimizers import (
    Clock,
    Cooldown,
    Cosine,
    Every,
    Floored,
    LinearCooldown,
    Ramp,
    Repeat,
    Sigmoid,
    Span,
    Warmup,
    load_recipe,
)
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


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Cosine(3, 1, start=100, end=400), [3, 3, 2.5, 1.5, 1, 1]),
        (Ramp(0, 16, end=400, exponent=2), [0, 1, 4, 9, 16, 16]),
        (Cooldown(2, end=400, fraction=0.5, power=2, floor=0.2), [2, 2, 2, 0.8, 0.4, 0.4]),
        (Floored(LinearCooldown(6, 1), 2.5), [6, 5, 4, 3, 2.5, 2.5]),
        (Sigmoid(1, 3, middle=200, width=0.01), [1, 1, 2, 3, 3, 3]),
        (Repeat(Cosine(4, 0, end=300), 300), [4, 3, 1, 4, 3, 1]),
    ],
)
@pytest.mark.parametrize("steps", [6, 600, 4200])
def test_each_curve_keeps_its_shape_and_can_be_scaled(schedule, values, steps):
    for factor in (1, 3):
        found = [schedule.scaled(factor).at(Clock(t, steps, 600)) for t in range(0, steps, steps // 6)]
        assert found == pytest.approx([factor * value for value in values])


@pytest.mark.parametrize(("steps", "due"), [(90, [29, 59, 89]), (70, [9, 39, 69]), (5, [4])])
def test_periodic_work_ends_every_run(steps, due):
    assert [t for t in range(steps) if Every(30).at(Clock(t, steps, 3210))] == due
