"""The initial weights against their distributions."""

import pytest
import torch
from helpers import FIRST_RECIPES, weights_of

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
