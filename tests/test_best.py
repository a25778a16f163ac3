"""`soap-muon`, `frontier`, the paper's recipes and the combinations: what the recorded numbers do not cover."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers import distance, seeded_gradients, synthetic_step, toy_batch, toy_model, weights_of, with_spectrum
from torch.testing import assert_close

from benchmarks.plain_best import PLAIN_BEST
from optimizers import Clock, Group, Newton, Power, Recipe, Soap, Span, Step, bases, build_optimizer, load_recipe
from optimizers.checks import with_dependants
from optimizers.settings import apply_changes, list_entries
from optimizers.stages import shampoo
from speedrun.experiments.sweep import ablations
from train_gpt import build_model

MILESTONES = {
    "soap-muon": [300, 1500, 1625, 1950, 2400, 2800, 2897],
    "frontier": [300, 514, 1000, 1008, 1400, 1450, 1890, 2040, 2101, 2200],
}


@pytest.mark.parametrize("name", MILESTONES)
def test_the_steps_around_every_milestone_equal_the_plain_ones(name):
    """In float64, so that a phase one step out, the gate's cap or the rounds of the root would show."""
    model, twin = toy_model(name, torch.float64), toy_model(name, torch.float64)
    ours, plain = build_optimizer(name, model), PLAIN_BEST[name](twin)
    steps = [*range(8), *(t for milestone in MILESTONES[name] for t in range(milestone - 2, milestone + 3))]
    plain.before_gradient()
    for t in steps:
        ours.t = plain.t = t
        start = weights_of(twin)
        for parameter, grad in zip(twin.parameters(), seeded_gradients(twin, t), strict=True):
            parameter.grad = grad
        synthetic_step(model, ours, t)
        plain.step()
        for key, state in ours.state_dict()["state"].items() if t < 8 else ():
            if "left_basis" in state:  # rounding picks the bases until the statistics have full rank
                plain.state[key].update(QL=state["left_basis"], QR=state["right_basis"], V=state["rotated_square"])
        found, wanted = [], [weights_of(twin), plain.validated()]
        for raw in (True, False):
            with ours.evaluation(raw):
                found.append(weights_of(model))
        plain.before_gradient()
        for one, other in zip([*found, weights_of(model)], [*wanted, weights_of(twin)], strict=True):
            for key in start:
                allowed = 1e-4 * (other[key] - start[key]).norm() + 1e-6 * start[key].norm()  # rates are float32
                assert (one[key] - other[key]).norm() < allowed, (t, key)


def test_the_root_has_exactly_its_rounds():
    square = torch.diag(torch.logspace(0, -9, 64, dtype=torch.float64))[None]
    x, plain = torch.eye(64, dtype=torch.float64)[None], PLAIN_BEST["frontier"](torch.nn.Identity())
    for plain.t, rounds in ((1449, 8), (1450, 10)):
        for backend in ("float32", "eigen"):
            assert (
                distance(shampoo.inverse_fourth_root(square, x, rounds, 0.01, backend)[0], plain.root(square[0], x[0]))
                < 1e-12
            )
    stage = load_recipe("frontier").groups["blocks.*.*.weight"].stages[4]
    assert [stage.rounds.at(Clock(t, 2450, 2450)) for t in (1449, 1450)] == [8, 10]


@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_tf32_is_allowed_for_the_large_sides_products_only(monkeypatch, graphs, request, precision):
    seen, matmul = [], torch.backends.cuda.matmul
    matmul.fp32_precision = precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    product = torch.Tensor.__matmul__
    square, x = torch.eye(6)[None] + 0.1, torch.randn(1, 6, 3)
    wanted = shampoo.inverse_fourth_root(square, x, 8, 0.01, "float32")
    monkeypatch.setattr(shampoo, "TF32_ABOVE", 5)
    compiled = torch.compile(shampoo.inverse_fourth_root, fullgraph=True)
    assert_close(compiled(square, x, 8, 0.01, "float32"), wanted)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda *pair: seen.append(matmul.fp32_precision) or product(*pair))
    shampoo.inverse_fourth_root(square, x, 8, 0.01, "float32")
    assert seen == ["tf32"] * 44 and matmul.fp32_precision == precision


def test_a_bf16_embedding_follows_the_master_copy_as_published():
    """A direct transcription, with real casts. The run is short enough to have every phase."""
    model = toy_model("frontier", num_layers=1)
    model.use_bf16()
    optimizer, recipe = build_optimizer("frontier", model, 49), load_recipe("frontier")  # a step is 50 of the recipe's
    theta = model.embed.weight.detach().clone()
    m = v = torch.zeros_like(theta).float()
    b, previous, z, e = torch.zeros_like(theta), theta, None, None
    for t in range(49):
        rate, now = recipe.groups["embed.weight"].lr.at(Clock(t, 49, 2450)), 50 * t
        grad = seeded_gradients(model, t)[0].float()
        m, v = m.lerp(grad, 0.2), v.lerp(grad * grad, 0.01)
        update = rate * m / (1 - 0.8 ** (t + 1)) / ((v / (1 - 0.99 ** (t + 1))).sqrt() + 1e-10)
        if now < 1000:
            m, v, theta = m.bfloat16().float(), v.bfloat16().float(), (theta - update).bfloat16()
        else:
            z = (theta.float() if z is None else z + (theta.float() - previous.float())) - update
            theta = z.bfloat16()
            e = z if now < 2040 else e.lerp(z, 0.01)
        b, previous = b.float().lerp(theta.float() - previous.float(), 0.01).bfloat16(), theta
        synthetic_step(model, optimizer, t)
        with optimizer.evaluation():
            assert (model.embed.weight != theta).float().mean() < 0.02, t
        theta = (theta + rate * b.float()).bfloat16() if 299 <= now < 1889 else theta
        probe = (theta + 0.45 * min((now - 2099) / 100, 1) * (theta - e)).bfloat16() if now > 2099 else theta
        assert (model.embed.weight != probe).float().mean() < 0.02, t


def test_rounding_on_the_bits_is_the_cast():
    x = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0)).int().view(torch.float32)
    x = torch.cat([x[x.isfinite()], torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0])])  # with ties
    assert Step(x, x, x, {}, "float32", torch.bfloat16).as_stored(x).equal(x.bfloat16().float())


def awkward_products(side):
    """Columns of every scale; a condition number of 1e6; low rank; and zero."""
    spread = with_spectrum(side, side, torch.logspace(0, -6, side, dtype=torch.float64))[0].float()
    plain = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    return torch.stack([plain * torch.logspace(8, -8, side), spread, plain[:, :3] @ plain[:3], 0 * plain])


@pytest.mark.parametrize("method", [bases.cholesky_q, bases.householder_q_by_panels])
def test_each_way_to_a_basis_gives_the_q_of_qr(method):
    z = awkward_products(300)
    q = method(z.clone())
    assert_close(q.mT @ q, torch.eye(300).expand_as(q), atol=1e-4, rtol=0)
    assert ((q.mT @ z).tril(-1).norm(dim=1) <= 1e-5 * z.norm(dim=1)).all()
    assert_close((q[0] * torch.linalg.qr(z[0].double()).Q).sum(0).abs(), torch.ones(300).double(), atol=1e-3, rtol=0)


def trained(recipe, steps, length=None, overlaps=False, **options):
    model = toy_model(recipe, num_layers=1)
    optimizer = build_optimizer(recipe, model, length or steps, **options)
    optimizer.overlaps = overlaps
    for step in range(steps):
        synthetic_step(model, optimizer, step)
    return model, optimizer


def test_a_refresh_overlaps_the_next_pass_and_the_weights_do_not(monkeypatch):
    twin, twin_optimizer = trained("soap-muon", 6, 7)
    model, optimizer = trained("soap-muon", 5, 7, overlaps=True)
    optimizer.finish_refresh()
    released, refresh = threading.Event(), Soap.refresh
    monkeypatch.setattr(Soap, "refresh", lambda *args: released.wait(60) and refresh(*args))
    synthetic_step(model, optimizer, 5)
    assert_close(weights_of(model), weights_of(twin), rtol=0, atol=0)
    assert model(*toy_batch(0)).isfinite() and not optimizer.background.pending.done()
    threading.Timer(0.05, released.set).start()
    assert_close(optimizer.state_dict(), twin_optimizer.state_dict(), rtol=0, atol=0)
    monkeypatch.setattr(Soap, "refresh", lambda *_: 1 / 0)
    synthetic_step(model, optimizer, 6)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()


def test_the_refresh_thread_is_left_alone_when_no_refresh_is_due():
    model, optimizer = trained("contra-soft", 0, 100, overlaps=True)
    started = []
    for step in range(12):
        synthetic_step(model, optimizer, step)
        started += [step] * (optimizer.background.pending is not None)
    assert started == [0, 10]


def test_every_idea_of_frontier_can_be_left_out_and_matters_in_a_short_run():
    def outcome(recipe):
        model = toy_model(recipe, num_layers=1)
        model.use_bf16()
        model.blocks[0].attn.q.weight.data.mul_(9)  # so that the row floor binds
        optimizer = build_optimizer(recipe, model, 17)
        for step in range(17):
            synthetic_step(model, optimizer, step)
        with optimizer.evaluation():
            shown = [weight.detach().flatten().float().clone() for weight in model.parameters()]
        return torch.cat([*shown, *(weight.detach().flatten().float() for weight in model.parameters())])

    recipe = load_recipe("frontier")
    whole, stages = (
        outcome(recipe),
        {type(stage).__name__ for group in recipe.groups.values() for stage in group.stages},
    )
    assert len(stages) == 19
    for (change,) in ablations(recipe, sorted(stages)):
        without = outcome(apply_changes(recipe, with_dependants(recipe, [change])))
        assert without.isfinite().all() and not without.equal(whole), change


@pytest.mark.parametrize("steps", [10, 33, 300, 9000])
@pytest.mark.parametrize("name", ["soap-muon", "frontier"])
def test_every_phase_takes_place_in_a_run_of_another_length(name, steps):
    recipe = load_recipe(name)
    for span in {entry.value for entry in list_entries(recipe) if isinstance(entry.value, Span)}:
        values = [span.at(Clock(t, steps, recipe.steps)) for t in range(steps)]
        share = (min(span.end or recipe.steps, recipe.steps) - span.start) / recipe.steps
        assert 0 < sum(values) < steps and abs(sum(values) - share * steps) <= 1


@pytest.mark.parametrize("name", ["soap-muon", pytest.param("frontier", marks=pytest.mark.long)])
def test_no_change_of_phase_compiles_anything_after_the_warm_up(name, graphs):
    """One matrix of each kind of group, since tracing is slow."""
    recipe = load_recipe(name)
    groups = {"0": recipe.groups["blocks.*.attn.proj.weight"], "1": recipe.groups["proj.weight"]}
    recipe, found = replace(recipe, groups=groups), []
    for compiled in (True, False):
        torch.manual_seed(0)
        model = torch.nn.ParameterList([torch.randn(6, 6), torch.randn(9, 6)])
        optimizer = build_optimizer(recipe, model, 20, compiled=compiled)
        optimizer.warm_up(lambda: None)
        warm = len(graphs)
        for step in range(20):
            synthetic_step(model, optimizer, step)
        assert len(graphs) == warm == (5 if name == "frontier" else 2)
        found.append(weights_of(model))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["soap-muon", "frontier"])
def test_signed_gains(name):
    torch.manual_seed(0)
    model = build_model(name, 64, 12, 512, 16)
    signs = []
    for depth, block in enumerate(model.blocks):
        bound = 512**-0.5 * (1 - 0.3 * depth / 11)
        assert 0.999 * bound < block.mlp.fc.weight.abs().max() <= bound * 1.000001
        assert block.mlp.fc.bias.abs().max() > 0.99 * 512**-0.5 and not block.mlp.proj.weight.any()
        signs.append(8 * (block.norm2.gains.detach() - 1))
        assert signs[-1].abs().eq(1).all() and (block.norm1.gains + block.norm2.gains).eq(2).all()
    sums = torch.stack(signs).view(12, -1, 16).sum(-1)
    assert sums[6::2].equal(-sums[7::2]) and not sums[4].equal(-sums[5])
    assert 0.4 < (signs[6] == signs[7]).float().mean() < 0.6
    # A sum of 16 free signs has a deviation of 4; halved, and rounded to an even number, of about 2.1.
    assert sums[:6].std() == pytest.approx(4, rel=0.15) and sums[6::2].std() == pytest.approx(2.1, rel=0.2)
    assert abs(torch.stack(signs[6:]).view(-1, 16).mean(0)).max() < 0.3 and model.norm1.gains.eq(1).all()


def test_the_older_model_starts_uniform_and_has_the_papers_size():
    torch.manual_seed(0)
    for name, weight in weights_of(build_model("gpt2-newton", 512, 1, 256)).items():
        bound = weight.size(1) ** -0.5
        assert weight.abs().max() <= bound and weight.std() == pytest.approx(bound / 3**0.5, rel=0.01), name
    with torch.device("meta"):
        model = build_model("gpt2-muon")
    assert sum(weight.numel() for weight in model.parameters()) == 50257 * 768 + 12 * 12 * 768**2
    assert model.blocks[0].attn.head_dim == 64


@pytest.mark.parametrize("shape", [(40, 12), (12, 40), (12, 12)])
def test_the_power_map_against_the_svd(shape):
    values = torch.cat([50 * torch.logspace(0, -4, 10, dtype=torch.float64), torch.zeros(2)])
    matrix, left, right = with_spectrum(*shape, values)
    assert distance(Power().direction(matrix.float()[None], None)[0], left * values**0.125 @ right.T) < 1e-3


@pytest.mark.parametrize("base", ["contra-soft", "frontier"])
def test_a_combination_is_its_base_with_newton_first(base):
    model = toy_model()
    one, other = load_recipe(base), load_recipe(f"newton-{base}")
    for name, weight in model.named_parameters():
        old, new = (recipe.groups[recipe.pattern_of(name)] for recipe in (one, other))
        is_hidden = name.startswith("blocks") and weight.ndim == 2
        assert list(new.stages) == [Newton(64, 4 if "mlp.proj" in name else 1)] * is_hidden + list(old.stages)
        assert new.lr == old.lr


def test_after_newton_soap_learns_the_preconditioned_gradient():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False))
    optimizer = build_optimizer(Recipe(steps=2, init=print, groups={"*": Group([Newton(1), Soap(1)], lr=1)}), model)
    model(torch.randn(9, 4)).square().sum().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"]["0.weight"]
    grad = model[0].weight.grad @ state["inverse_covariance"][0]
    assert_close(state["right_gram"], 0.1 * grad.T @ grad)
