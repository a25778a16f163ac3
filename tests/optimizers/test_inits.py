"""The initial weights against their distributions."""

import pytest
import torch
from helpers import FIRST_RECIPES, speedrun, weights_of

from optimizers import RecipeError, build_optimizer, load_recipe, normal_init
from train_gpt import build_model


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


@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_initial_weights(recipe):
    torch.manual_seed(0)
    normal = recipe in ("muon", "newton")
    for name, weight in weights_of(build_model(recipe, 512, 1, 256, 64)).items():
        assert weight.dtype == torch.float32
        if name.endswith("gains"):
            assert (weight == 1).all()
        elif "proj" in name or (normal and name.endswith("bias")):
            assert not weight.any(), name
        else:
            gaussian = normal or name == "embed.weight"
            deviation = 1 if name == "embed.weight" else ((0.33 if normal else 1 / 3) / 256) ** 0.5
            noise = 4 / weight.numel() ** 0.5
            assert weight.mean().abs() < noise * deviation, name
            assert weight.std() == pytest.approx(deviation, rel=noise), name
            assert weight.abs().max() > 3.5 * deviation if gaussian else weight.abs().max() <= 1 / 16, name


@pytest.mark.parametrize("recipe", ["muonh", "muloco", "kl-soap"])
def test_initial_weights_on_spheres(recipe):
    torch.manual_seed(0)
    normal = recipe == "muonh"
    for name, weight in weights_of(build_model(recipe, 512, 1, 256, 64)).items():
        is_zero = (normal or "proj" in name) if name.endswith("bias") else name == "proj.weight" and not normal
        if name.endswith("gains") or is_zero:
            assert (weight == (not is_zero)).all(), name
            continue
        factor = {"attn.proj.weight": 1.25, "mlp.fc.weight": 1.5, "mlp.proj.weight": 3}.get(name[9:], 1)
        bound = factor / (32 if "mlp.proj" in name else 16)
        deviation = 1 if name == "embed.weight" else bound * (0.33 if normal else 1 / 3) ** 0.5
        assert weight.std() == pytest.approx(deviation, rel=4 / weight.numel() ** 0.5), name
        assert (weight.abs().max() > 1.0001 * bound) == (normal or name == "embed.weight"), name


def test_the_other_records_have_the_normal_init():
    names = ["toner", "normuon", "aurora", "ema-nesterov", "muown", "dynmuon", "pmuon", "sinksoap", "shampoo"]
    assert {load_recipe(name).init for name in names} == {normal_init}


def test_a_hyperball_around_a_zero_matrix_is_refused():
    status, _, said = speedrun("bundle", "muon", "--set=hidden.Decay=Hyperball()")
    assert status == 2 and "blocks.0.attn.proj.weight starts at zero" in said
    with pytest.raises(RecipeError, match="starts at zero"):
        build_optimizer("muonh", build_model("muon", 8, 1, 8, 4))
