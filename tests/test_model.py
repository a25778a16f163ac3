"""The model against the benchmark's formulas, written out in float64."""

import torch
from helpers import distance, toy_batch, toy_model

from train_gpt import build_model


def written_out_loss(weights, inputs, targets, head=8):
    def rms(x):
        return x / (x.square().mean(-1, keepdim=True) + 2**-23).sqrt()

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def rotate(x):
        frequencies = [1024 ** (-j / (head // 4 - 1)) for j in range(head // 4)] + [0] * (head // 4)
        angle = torch.arange(x.size(1))[:, None] * torch.tensor(frequencies, dtype=torch.float64)
        one, two = x.chunk(2, -1)
        return torch.cat([one * angle.cos() + two * angle.sin(), -one * angle.sin() + two * angle.cos()], -1)

    x = weights["norm1.gains"] * rms(weights["embed.weight"][inputs])
    future = torch.full((x.size(1),) * 2, -torch.inf).triu(1)
    for block in ("blocks.0", "blocks.1"):
        normed = weights[f"{block}.norm1.gains"] * rms(x)
        heads = zip(*(linear(normed, f"{block}.attn.{part}").split(head, -1) for part in "qkv"), strict=True)
        mixed = [(0.12 * rotate(rms(q)) @ rotate(rms(k)).mT + future).softmax(-1) @ v for q, k, v in heads]
        x = x + linear(torch.cat(mixed, -1), f"{block}.attn.proj")
        wide = linear(weights[f"{block}.norm2.gains"] * rms(x), f"{block}.mlp.fc")
        x = x + linear(wide.clamp(min=0) ** 2, f"{block}.mlp.proj")
    z = linear(weights["norm2.gains"] * rms(x), "proj")
    return -(15 * z / (z**2 + 225).sqrt()).log_softmax(-1).gather(-1, targets[..., None]).sum()


def test_loss_and_gradients():
    model = toy_model()
    with torch.no_grad():
        model.proj.weight.mul_(20)  # logits that feel the cap
        model.embed.weight.mul_(3e-4)  # inputs that feel the ε
    weights = {name: weight.detach().double().requires_grad_() for name, weight in model.named_parameters()}
    loss, wanted = model(*toy_batch(0)), written_out_loss(weights, *toy_batch(0))
    (loss + wanted).backward()
    assert distance(loss.detach(), wanted.detach()) < 1e-6
    for name, weight in model.named_parameters():
        assert distance(weight.grad, weights[name].grad) < 1e-4, name


def test_the_default_size_is_the_benchmarks():
    with torch.device("meta"):
        model = build_model("muon")
    block = 12 * 768**2 + 9 * 768 + 2 * 768
    assert sum(weight.numel() for weight in model.parameters()) == 12 * block + 50304 * (2 * 768 + 1) + 2 * 768
    assert model.blocks[0].attn.head_dim == 128
