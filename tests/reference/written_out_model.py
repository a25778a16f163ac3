"""The benchmark's model, written out from its formulas for float64."""

import torch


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
