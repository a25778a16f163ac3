"""Newton-Muon's preconditioner, and Toner's."""

import pytest
import torch
from helpers import assert_equal, distance, on_ranks, toy_batch, toy_model, weights_of
from sample_stages import recipe_of
from torch.testing import assert_close

from optimizers import Nesterov, Newton, Soap, TangentDecay, Tone, Toner, build_optimizer
from optimizers.engine import cpu
from optimizers.engine.collectives import rank, world_size
from optimizers.stages import roots


def test_a_failed_cholesky_skips_only_that_refresh():
    stage = Newton(period=1)
    state = stage.init_state(torch.zeros(3, 2, 4))
    rank_one, broken = torch.ones(4, 4), -torch.eye(4)
    with pytest.warns(UserWarning, match="Cholesky"):
        stage.absorb(torch.stack([rank_one, broken, broken * torch.nan])[:, None], state)
    covariance = 0.95 * 0.001 * torch.eye(4) + 0.05 * rank_one
    inverse = torch.linalg.inv(covariance + (0.2 * covariance.trace() / 4 + 1e-8) * torch.eye(4))
    torch.testing.assert_close(state["inverse_covariance"][:, 0], torch.stack([inverse, torch.eye(4), torch.eye(4)]))
    torch.testing.assert_close(state["covariance"][1:, 0], 0.001 * torch.eye(4).expand(2, 4, 4))


def one_step(stages, inputs):
    """Of a linear layer, at a rate of 1: its old weight, its gradient, its new weight and its state."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(inputs.size(-1), 3, bias=False)).double()
    optimizer, old = build_optimizer(recipe_of(*stages, lr=1), model), model[0].weight.detach().clone()
    with torch.no_grad():
        model(100 + inputs)  # as validation does
    model(inputs).sin().sum().backward()
    optimizer.step()
    return old, model[0].weight.grad, model[0].weight.detach(), optimizer.state_dict()["state"]["0.weight"]


def power_of(symmetric, power):
    vectors, values, _ = torch.linalg.svd(symmetric)
    return vectors * values**power @ vectors.T


def skewed_inputs(*shape):
    return torch.randn(*shape, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).cumsum(-1) + 1


@pytest.mark.parametrize(("length", "counted"), [(1024, 94), (16, 16), (33, 32), (34, 33), (49, 33), (50, 34)])
def test_toner_counts_its_positions_and_no_validation(length, counted):
    z = skewed_inputs(2, length)
    places = [at for at in range(length) if at < 32 or at % 16 == 1]
    rows = z[:, places].flatten(0, 1)
    assert len(places) == counted
    assert_close(one_step([Toner()], z)[3]["covariance"][0], 0.05 * rows.T @ rows / len(rows))


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("power", [1, 0.5, 0.3])
def test_the_power_the_damping_and_the_blocks_are_settings_of_both(power, blocks):
    z, one = skewed_inputs(20), torch.eye(6 // blocks, dtype=torch.float64)
    parts = [part.T @ part / 20 for part in z.chunk(blocks, -1)]
    damped = {
        Newton: [part + (0.1 * part.diag().mean() + 1e-8) * one for part in parts],
        Toner: [part / part.diag().mean() + 0.1 * one for part in parts],
    }
    for kind, matrices in damped.items():
        old, grad, new, _ = one_step([kind(period=1, blocks=blocks, beta=0, ridge=0.1, power=power)], z)
        assert_close(old - new, grad @ torch.block_diag(*(power_of(matrix, -power) for matrix in matrices)))


def test_after_momentum_later_stages_see_the_whitened_gradient():
    old, grad, new, state = one_step([Nesterov(0.5), Toner(), Soap(1)], skewed_inputs(20))
    whitened = grad @ state["inverse_covariance"][0]
    assert_close(old - new, 0.75 * whitened)
    assert_close(state["right_gram"], 0.1 * whitened.T @ whitened)


def test_soap_toners_second_factor_keeps_the_norm_and_its_decay_reads_the_new_weight():
    z = skewed_inputs(20)
    old, grad, new, _ = one_step([Toner(), Tone(keeps_norm=True), TangentDecay(0.08)], z)
    damped = z.T @ z / (z.T @ z).diag().mean() + 0.001 * torch.eye(6, dtype=torch.float64)
    whitened, quarter = grad @ power_of(damped, -0.5), power_of(damped, -0.25)
    toned = whitened @ power_of(damped, -0.125)
    moved = old - toned * whitened.norm() / toned.norm()
    pull = moved @ quarter / quarter.diag().mean()
    assert_close(new, moved - 0.08 * (pull - moved * (pull * moved).sum() / moved.square().sum()))


@pytest.mark.parametrize("failure", ["raises", "gives NaN"])
def test_a_failed_decomposition_is_repeated_in_float64(monkeypatch, failure):
    def fragile(x, eigh=torch.linalg.eigh):
        if x.dtype == torch.float32 and failure == "raises":
            raise torch.linalg.LinAlgError
        return [part * (torch.nan if x.dtype == torch.float32 else 1) for part in eigh(x)]

    z, states = skewed_inputs(20).float(), [Toner().init_state(torch.zeros(1, 3, 6)) for _ in range(2)]
    for state in states:
        state["covariance"] = state["covariance"].clone()
        Toner().absorb((z.T @ z)[None, None], state)
        monkeypatch.setattr(torch.linalg, "eigh", fragile)
    assert_close(*states, rtol=1e-4, atol=1e-4)


def toned(_=None, idle=None):
    """The number of decompositions in three steps, the weights and the state."""
    model, calls, decompose = toy_model("toner", torch.float64), [], roots.eigendecompose
    optimizer = build_optimizer("toner", model, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roots, "eigendecompose", lambda x: calls.append(len(x)) or decompose(x))
        for step in range(3):
            model(*(part.chunk(world_size())[rank()] for part in toy_batch(step))).backward()
            if idle:
                model.get_parameter(idle).grad = None
            optimizer.step()
            optimizer.zero_grad()
    return sum(calls), weights_of(model), optimizer.state_dict()["state"]


def test_q_k_and_v_share_their_factors_on_any_ranks_and_in_any_stacks(tmp_path, monkeypatch):
    count, weights, state = toned()
    assert count == 3 * 2 * 4  # steps, blocks, and inputs in a block
    for key in Toner().shared_state:
        assert_equal(*(state[f"blocks.1.attn.{name}.weight"][key] for name in "qv"))
    results = on_ranks(3, toned, tmp_path)
    assert sum(result[0] for result in results) == count
    assert all(distance(found, weights[name]) < 1e-9 for name, found in results[2][1].items())
    monkeypatch.setattr(cpu, "CPU_STACK_ENTRIES", 256)
    assert toned()[0] == count


def test_a_layer_with_no_gradient_does_not_hold_back_the_statistic_that_it_shares():
    first, other = (toned(idle=f"blocks.0.attn.{name}.weight")[2] for name in "qk")
    assert not first["blocks.0.attn.q.weight"]["covariance"].any()
    assert distance(*(state["blocks.0.attn.v.weight"]["covariance"] for state in (first, other))) < 0.01
