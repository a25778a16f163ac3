"""The spectral stages against the SVD, on every back end."""

import pytest
import torch
from helpers import distance, with_spectrum
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PUBLISHED_SOFT, plain_iterates
from optimizers import POLAR_EXPRESS, Contra, ContraToSoft, Iteration, Power, Spectral, Step


@pytest.mark.parametrize("shape", [(40, 12), (12, 40), (12, 12)])
def test_the_power_map_against_the_svd(shape):
    values = torch.cat([50 * torch.logspace(0, -4, 10, dtype=torch.float64), torch.zeros(2)])
    matrix, left, right = with_spectrum(*shape, values)
    assert distance(Power().direction(matrix.float()[None], None)[0], left * values**0.125 @ right.T) < 1e-3


SHAPES = [(48, 48), (96, 24), (24, 96), (1, 30), (30, 1)]


def apply(stage, matrix, backend):
    stack = matrix.float()[None]
    return stage.direction(stack, Step(stack, stack, torch.ones(()), {}, backend))[0]


def falling(rows, columns, lowest=-3):
    values = 7 * torch.logspace(0, lowest, min(rows, columns), dtype=torch.float64)
    return values, *with_spectrum(rows, columns, values)


def scalar_iterates(x, a=2, b=-1.5, c=0.5, count=12):
    iterates = [x]
    for _ in range(count):
        iterates.append(x := a * x + b * x**3 + c * x**5)
    return iterates


def soft_stage(contra, soft):
    return ContraToSoft(norm="schatten4", contra=contra, soft=soft, weights=tuple(PUBLISHED_SOFT))


def soft_curve(values, contra, soft):
    x = scalar_iterates(values / values.norm(4))

    def fit(y):
        return y * x[12].norm(4) / y.norm(4)

    softened = sum(weight * iterate for weight, iterate in zip(PUBLISHED_SOFT, x, strict=False))
    return fit(fit(x[12] - contra * x[0]).lerp(fit(softened), soft))


@pytest.mark.parametrize("backend", ["float32", "eigen"])
@pytest.mark.parametrize("shape", SHAPES)
class TestAgainstTheSvd:
    def test_muon(self, shape, backend):
        values, matrix, left, right = falling(*shape, lowest=-5)
        wanted = left * scalar_iterates(values / values.norm())[-1] @ right.T
        assert distance(apply(Spectral(), matrix, backend), wanted) < 3e-4

    def test_another_iteration(self, shape, backend):
        values, matrix, left, right = falling(*shape)
        five = (3.4445, -4.775, 2.0315, 5)
        wanted = left * scalar_iterates(values / values.norm(), *five)[-1] @ right.T
        assert distance(apply(Spectral(iteration=Iteration(*five)), matrix, backend), wanted) < 1e-4

    def test_contra(self, shape, backend):
        values = falling(*shape)[0]
        values[0] *= 3  # a gap, so that five rounds of the power method find the top
        matrix, left, right = with_spectrum(*shape, values)
        polar = scalar_iterates(values / values.norm())[-1]
        damped = polar - 0.2 * values / values[0]
        wanted = left * (damped * polar.norm() / damped.norm()) @ right.T
        assert distance(apply(Contra(contra=0.2), matrix, backend), wanted) < 3e-4

    @pytest.mark.parametrize(("contra", "soft"), [(0.2, 0), (0, 0), (0, 1), (0.1, 0.4)])
    def test_contra_to_soft(self, shape, backend, contra, soft):
        values, matrix, left, right = falling(*shape)
        wanted = left * soft_curve(values, contra, soft) @ right.T
        assert distance(apply(soft_stage(contra, soft), matrix, backend), wanted) < 1e-4


@pytest.mark.parametrize("shape", [(400, 1600), (1600, 400)])
def test_the_eigen_back_end_at_a_size_that_takes_bands_and_slabs(shape):
    values, matrix, left, right = falling(*shape, lowest=-5)
    wanted = left * soft_curve(values, 0.1, 0.4) @ right.T
    assert distance(apply(soft_stage(0.1, 0.4), matrix, "eigen"), wanted) < 3e-4


@pytest.mark.parametrize("lowest", [-1, -3, -5])
@pytest.mark.parametrize("shape", [(128, 128), (256, 64), (64, 256)])
def test_bf16_is_as_close_to_the_polynomial_as_a_plain_bf16_loop(shape, lowest):
    values, matrix, left, right = falling(*shape, lowest)
    exact = left * scalar_iterates(values / values.norm())[-1] @ right.T
    rounded = matrix.bfloat16()
    plain = plain_iterates(rounded / (rounded.norm() + 1e-7))[-1]
    assert distance(apply(Spectral(), matrix, "bfloat16"), exact) <= distance(plain, exact)


def test_bf16_follows_the_soft_curve():
    values, matrix, left, right = falling(256, 64, lowest=-1.5)
    wanted = left * soft_curve(values, 0.1, 0.4) @ right.T
    assert distance(apply(soft_stage(0.1, 0.4), matrix, "bfloat16"), wanted) < 0.03


@pytest.mark.parametrize("backend", ["float32", "eigen"])
@pytest.mark.parametrize("norm", ["frobenius", "schatten4"])
def test_the_published_epsilon_of_each_bound(backend, norm):
    values = torch.tensor([5e-8, 1e-11], dtype=torch.float64)
    matrix, left, right = with_spectrum(2, 2, values)
    bound = values.norm() + 1e-7 if norm == "frobenius" else 1e-7
    wanted = left * scalar_iterates(values / bound)[-1] @ right.T
    assert distance(apply(Spectral(norm=norm), matrix, backend), wanted) < 2e-3


@pytest.mark.parametrize("backend", ["bfloat16", "float32", "eigen"])
@pytest.mark.parametrize("stage", [Spectral(), Contra(contra=0.2), soft_stage(0.1, 0.4)])
def test_scale_does_not_matter_and_zero_stays_zero(stage, backend):
    matrix = falling(24, 96, lowest=-1)[1]
    for scale in (2.0**-10, 2.0**24):
        error = distance(apply(stage, scale * matrix, backend), apply(stage, matrix, backend))
        assert error < (0.03 if backend == "bfloat16" else 1e-4)
    assert not apply(stage, 0 * matrix, backend).any()


def test_contra_and_soft_take_one_pass():
    def operations(stage):
        with FlopCounterMode(display=False) as counter:
            apply(stage, torch.ones(64, 256), "float32")
        return counter.get_total_flops()

    plain_pass = 12 * 2 * 64 * 64 * (256 + 64 + 256)
    assert operations(Spectral()) < 0.6 * plain_pass  # the Gram form
    assert operations(Contra(contra=0.2)) - operations(Spectral()) < 0.01 * plain_pass
    assert operations(soft_stage(0.1, 0.4)) < 0.8 * plain_pass  # five Gram norms, and a product for each run


@pytest.mark.parametrize(("backend", "tolerance"), [("float32", 1e-3), ("eigen", 1e-4), ("bfloat16", 0.08)])
@pytest.mark.parametrize(
    "iteration", [POLAR_EXPRESS, Iteration(2, -1.5, 0.5, 7, opening=((1.5, -0.5, 0), (3, -3.2, 1.2)))]
)
@pytest.mark.parametrize("shape", [(24, 24), (24, 96), (96, 24)])
def test_each_iterate_may_have_its_own_coefficients(shape, iteration, backend, tolerance):
    sigma = torch.logspace(0, -1.5, 24, dtype=torch.float64)
    matrix, left, right = with_spectrum(*shape, sigma)
    sigma = sigma / sigma.norm()
    for index in range(iteration.count):
        a, b, c = (
            iteration.opening[index] if index < len(iteration.opening) else (iteration.a, iteration.b, iteration.c)
        )
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    stack = matrix.float()[None]
    found = Spectral(iteration=iteration).direction(stack, Step(stack, stack, torch.ones(()), {}, backend))[0]
    assert distance(found, left * sigma @ right.T) < tolerance
