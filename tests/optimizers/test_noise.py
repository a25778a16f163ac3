"""A stage's random numbers."""

from dataclasses import dataclass

import pytest
import torch
from helpers import assert_equal, on_ranks, synthetic_step
from sample_stages import recipe_of
from scipy import stats

from optimizers import RecipeError, Stage, build_optimizer


@dataclass(frozen=True)
class Forgetful(Stage):
    rowwise = True

    def init_state(self, weight):
        return {"uniform": weight, "normal": weight}

    def direction(self, update, step):
        step.state.update(uniform=step.rand_like(update), normal=step.randn_like(update))
        return update


@dataclass(frozen=True)
class Keep(Forgetful):
    draws = True


def drawn(_=None, seed=3, t=0, stage=Keep, **options):
    model = torch.nn.ParameterList([torch.zeros(200, 150), torch.zeros(200, 150), torch.zeros(9)])
    optimizer = build_optimizer(recipe_of(stage()), model, **options)
    torch.manual_seed(seed)
    torch.rand(t + seed)  # the generator's position does not matter
    optimizer.t = t
    synthetic_step(model, optimizer, 0)
    return optimizer.state_dict()["state"]


def test_they_are_the_same_on_three_ranks_that_cut_the_rows_and_compiled(tmp_path, graphs):
    assert_equal(on_ranks(3, drawn, tmp_path)[0], drawn())
    assert_equal(drawn(compiled=True), drawn())


def test_they_have_their_distributions_and_nothing_is_correlated():
    first = drawn()
    uniform = first["0"]["uniform"]
    assert (
        stats.kstest(uniform.flatten(), "uniform").pvalue
        > 0.01
        < stats.kstest(first["0"]["normal"].flatten(), "norm").pvalue
    )
    others = [first["0"]["normal"], first["1"]["uniform"], drawn(seed=4)["0"]["uniform"], drawn(t=1)["0"]["uniform"]]
    samples = torch.stack([uniform, *others, uniform.roll(1, 0), uniform.roll(1, 1)]).flatten(1)
    assert (samples.corrcoef() - torch.eye(7)).abs().max() < 4 / uniform.numel() ** 0.5
    assert torch.linalg.matrix_norm(first["0"]["normal"], 2) < 1.05 * (200**0.5 + 150**0.5)


def test_a_stage_that_does_not_say_that_it_draws_is_told_to():
    with pytest.raises(RecipeError, match="draws = True"):
        drawn(stage=Forgetful)
