"""A trainer for two CPU ranks with the anatomy of upstream's baseline. The tests put our optimizers into it."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

code = Path(sys.argv[0]).read_text("utf-8")

########################################
#              Dataloader              #
########################################


def batches(pattern, tokens, seq_len=16):
    [path] = Path().glob(pattern)
    text = torch.from_numpy(np.fromfile(path, dtype="<u2", offset=1024).astype("int64"))
    share = tokens // dist.get_world_size()
    for start in range(dist.get_rank() * share, len(text), tokens):
        yield text[start : start + share].view(-1, seq_len), text[start + 1 : start + share + 1].view(-1, seq_len)


########################################
#             Architecture             #
########################################


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gains * F.rms_norm(x, x.shape[-1:])


class Mixer(nn.Module):
    def __init__(self, width, head_dim=8):
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width) for _ in range(4))

    def turned(self, x):
        quarter = self.head_dim // 4
        angles = torch.arange(x.size(-2))[:, None] * F.pad(1024 ** -torch.linspace(0, 1, quarter), (0, quarter))
        one, two = F.rms_norm(x, x.shape[-1:]).chunk(2, -1)
        return torch.cat([one * angles.cos() + two * angles.sin(), two * angles.cos() - one * angles.sin()], -1)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(self.turned(q), self.turned(k), v, is_causal=True, scale=0.12)
        return self.proj(mixed.transpose(1, 2).flatten(-2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn, self.norm1, self.norm2 = Mixer(width), Norm(width), Norm(width)
        self.mlp = nn.ModuleDict({"fc": nn.Linear(width, 4 * width), "proj": nn.Linear(4 * width, width)})

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp.proj(self.mlp.fc(self.norm2(x)).relu() ** 2)


class GPT(nn.Module):
    def __init__(self, vocab_size, num_layers, model_dim):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.blocks = nn.Sequential(*(Block(model_dim) for _ in range(num_layers)))
        self.proj, self.norm1, self.norm2 = nn.Linear(model_dim, vocab_size), Norm(model_dim), Norm(model_dim)

    def forward(self, inputs, targets):
        z = self.proj(self.norm2(self.blocks(self.norm1(self.embed(inputs)))))
        return F.cross_entropy((15 * z / (z**2 + 225).sqrt()).flatten(0, 1), targets.flatten(), reduction="sum")


########################################
#              Optimizer               #
########################################


def descent(parameters):
    return torch.optim.SGD(parameters, lr=0.001)


########################################
#                Setup                 #
########################################

dist.init_process_group("gloo")
log = Path("logs", f"{os.getpid()}.txt")
log.parent.mkdir(exist_ok=True)


def print0(text):
    if dist.get_rank() == 0:
        with log.open("a", encoding="utf-8") as file:
            print(text, file=file)


print0(f"{code}\n{'=' * 100}\nRunning PyTorch on CPU with world_size {dist.get_world_size()}\n{'=' * 100}")
val_tokens = 3 * 128
batch_size = 8 * 16
mbs = 2
val_inputs, val_targets = next(batches("data/text/t_val_*.bin", val_tokens))
model = GPT(vocab_size=320, num_layers=1, model_dim=16)
if os.getenv("COMPILE"):
    model.compile(backend="aot_eager", dynamic=False)

for _ in range(int(sys.argv[-1]) if sys.argv[1:] else 1):
    ########################################
    #       Init & Optim Hyperparams       #
    ########################################

    train_steps = 10
    optimizers = [descent(model.parameters())]

    def set_hparams(step):
        pass

    ########################################
    #        Training and Validation       #
    ########################################

    loader = batches("data/text/t_train_*.bin", batch_size)
    for p in model.parameters():
        dist.broadcast(p.detach(), 0)
    for step in range(train_steps + 1):
        if step % 8 == 0 or step == train_steps:
            model.eval()
            with torch.no_grad():
                total = model(val_inputs, val_targets)
            dist.all_reduce(total)
            print0(f"step:{step}/{train_steps} val_loss:{total / val_tokens:.5f} train_time:{step}.000s")
            model.train()
        if step == train_steps:
            break
        inputs, targets = next(loader)
        for part in zip(inputs.split(mbs), targets.split(mbs), strict=True):
            model(*part).backward()
        for p in model.parameters():
            dist.all_reduce(p.grad, op=dist.ReduceOp.SUM)
        set_hparams(step)
        for opt in optimizers:
            opt.step()
        model.zero_grad()

dist.destroy_process_group()
