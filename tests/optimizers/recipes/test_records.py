"""The leaderboard's recipes against plain ones, from their real initial weights and on real gradients."""

import pytest
import torch
from helpers import TOY, toy_batch, toy_model, weights_of
from reference.plain_records import LENGTHS, PlainRecord

from optimizers import Clock, build_optimizer, load_recipe
from train_gpt import build_model


def noting_inputs(model):
    found = {}
    for path, layer in model.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, x, path=path: found.update({f"{path}.weight": x[0].detach()}))
    return found


@pytest.mark.parametrize("scale", [1, pytest.param(1e-6, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", LENGTHS)
def test_each_step_of_a_short_run_equals_the_plain_one(name, scale):
    """The first gradients are exactly zero, sequences pass position 32, and at the small scale the ε values act."""
    torch.manual_seed(0)
    model, steps = build_model(name, **TOY | {"num_layers": 1}).double(), 34
    ours, plain, inputs = build_optimizer(name, model, steps), PlainRecord(name, steps), noting_inputs(model)

    def same_q(z, key, side):  # rounding picks the columns beyond Z's rank, so check ours and take it
        basis = state[key][f"{side}_vectors"]
        assert (basis.T @ z).tril(-1).norm() <= 1e-6 * z.norm()
        return basis

    plain.qr = same_q
    for t in range(steps):
        tokens = torch.randint(TOY["vocab_size"], (4, 71))
        (scale * model(tokens[:, :-1], tokens[:, 1:])).backward()
        start, grads = weights_of(model), {key: p.grad.clone() for key, p in model.named_parameters()}
        ours.step()
        ours.zero_grad()
        state = ours.state_dict()["state"] if name == "kl-soap" else None
        with ours.evaluation():
            shown = weights_of(model)
        for found, wanted in zip((shown, weights_of(model)), plain.step(t, start, grads, inputs), strict=True):
            for key in start:
                allowed = 1e-4 * (wanted[key] - start[key]).norm() + 1e-9 * start[key].norm()  # rates are float32
                assert (found[key] - wanted[key]).norm() <= allowed, (t, key)


def test_the_lengths_and_the_scored_steps_are_the_published_ones():
    recipes = {name: load_recipe(name) for name in (*LENGTHS, "soap-toner")}
    found = {name: (recipe.steps, recipe.scored_step(recipe.steps)) for name, recipe in recipes.items()}
    assert found == LENGTHS | {"soap-toner": (2900, 2650)}


def steps_on(name, pattern, place):
    recipe = load_recipe(name)
    during = recipe.groups[pattern].stages[place].during
    return [t for t in range(recipe.steps) if during.at(Clock(t, recipe.steps, recipe.steps))]


def test_the_phases_are_not_one_step_out():
    assert steps_on("muloco", "embed.weight", -1) == list(range(29, 3210, 30))
    assert steps_on("ema-nesterov", "*.bias", -1) == [t - 1 for t in range(500, 2400)]
    assert steps_on("soap-toner", "blocks.*.weight", -3) == list(range(1950))


def test_soap_toner_is_soap_muon_with_three_more_stages():
    base, toned = load_recipe("soap-muon"), load_recipe("soap-toner")
    assert toned.init is base.init and list(toned.groups) == list(base.groups)
    for old, new in zip(base.groups.values(), toned.groups.values(), strict=True):
        kept = [stage for stage in new.stages if type(stage).__name__ not in ("Toner", "Tone", "TangentDecay")]
        assert (kept, new.lr) == (list(old.stages), old.lr)


@pytest.mark.parametrize(
    ("name", "keys"), [("muloco", ["outer_start", "outer_momentum"]), ("ema-nesterov", ["velocity"])]
)
def test_what_follows_the_weights_has_their_dtype(name, keys):
    (model := toy_model(name)).use_bf16()
    optimizer = build_optimizer(name, model, 1)
    model(*toy_batch(0)).backward()
    optimizer.step()
    state = optimizer.state_dict()["state"]
    for parameter, dtype in (("embed.weight", torch.bfloat16), ("proj.weight", torch.float32)):
        assert all(state[parameter][key].dtype == dtype and state[parameter][key].any() for key in keys)
