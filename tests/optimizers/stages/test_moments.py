"""Adam against PyTorch's."""

import torch
from helpers import distance, seeded_gradients, toy_model

from optimizers import build_optimizer


def test_a_bf16_embedding_takes_the_step_of_fused_adamw():
    model = toy_model()
    twin = model.embed.bfloat16().weight.detach().clone()
    ours = build_optimizer("muon", model)
    theirs = torch.optim.AdamW([twin], 0.7, (0.8, 0.95), 1e-10, 0.001, fused=True)
    for step in range(5):
        twin.grad = model.embed.weight.grad = seeded_gradients(model, step)[0]
        ours.step()
        theirs.step()
    assert ours.state_dict()["state"]["embed.weight"]["mean"].dtype == torch.bfloat16
    assert distance(model.embed.weight.detach(), twin) < 1e-3
