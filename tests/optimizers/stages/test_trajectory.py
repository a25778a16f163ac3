"""The master copy, the average and the shifts of a weight."""

import torch
from helpers import seeded_gradients, synthetic_step, toy_model

from optimizers import Clock, build_optimizer, load_recipe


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
