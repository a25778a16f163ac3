"""The first five recipes written the obvious way: one matrix at a time, by default on one process.

It shares no code with `optimizers`, so it serves as the benchmark's baseline and as the tests' oracle.
`contra-soft` is computed as record 20 does: the iteration twice, and a Gram matrix for each norm.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

PUBLISHED_STEPS = {"adamw": 5625, "muon": 3250, "newton": 3300, "contra": 3225, "contra-soft": 3040}
PUBLISHED_SOFT = [0.1091613623, 0.07085664498, 0.05210528973, 0.05457295795, 0.05011334061, 0.03334622198]
PUBLISHED_SOFT += [0.05022104481, 0.1053727358, 0.1187323776, 0.1185061091, 0.1185059576, 0.1185059576]
POWER_SCALES = {
    "embed": 4.976805410800738e-05,
    "head": 5.184172302917436e-07,
    "vector": 1.6589351369335795e-06,
    "hidden": 3.3169534699576625e-06,
}
NEWTON_RATES = {"attn.proj": (0.025, 0.025), "mlp.fc": (0.03, 0.0375), "mlp.proj": (0.03, 0.025)}


def plain_iterates(x: Tensor, count: int = 12) -> list[Tensor]:
    tall = x.size(0) > x.size(1)
    x = x.T if tall else x
    iterates = [x]
    for _ in range(count):
        a = x @ x.T
        x = 2 * x + (-1.5 * a + 0.5 * a @ a) @ x
        iterates.append(x)
    return [x.T if tall else x for x in iterates]


@dataclass
class Setup:
    """How a plain optimizer is run. By default it owns every matrix, and iterates in the weights' dtype."""

    iterates: Callable[..., list[Tensor]] = plain_iterates
    dtype: torch.dtype | None = None
    owns: Callable[[str], bool] = lambda name: True
    exchange: Callable[[], None] = lambda: None  # after the matrices' step

    def narrow(self, x: Tensor) -> Tensor:
        return x.to(self.dtype or x.dtype)


def s_norm(x: Tensor) -> Tensor:
    return (x.T @ x if x.size(0) > x.size(1) else x @ x.T).norm().sqrt()


def unit_vector(x: Tensor) -> Tensor:
    return x / x.norm().clamp(min=1e-10)


def kind_of(name: str) -> str:
    if name.endswith(("bias", "gains")):
        return "vector"
    return {"embed.weight": "embed", "proj.weight": "head"}.get(name, "hidden")


def update_plain_bases(state: dict[str, Any], grad: Tensor, t: int, period: int) -> None:
    for axis, (side, g) in enumerate((("L", grad), ("R", grad.T))):
        if t == 0:
            state[side], state["V"] = 0.1 * g @ g.T, torch.zeros_like(grad)
            state["Q" + side] = torch.linalg.eigh(state[side]).eigenvectors.flip(1)
            continue
        state[side].lerp_(g @ g.T, 0.1)
        if t % period == 0:
            q = state["Q" + side]
            order = (q.T @ state[side] @ q).diagonal().argsort(descending=True, stable=True)
            state["V"] = state["V"].index_select(axis, order)
            state["Q" + side] = torch.linalg.qr(state[side] @ q[:, order]).Q


class PlainOptimizer:
    def __init__(self, recipe: str, model: nn.Module, steps: int | None = None, setup: Setup | None = None) -> None:
        self.recipe, self.model, self.t, self.setup = recipe, model, 0, setup or Setup()
        self.steps = steps or PUBLISHED_STEPS[recipe]
        self.stretch = self.steps / PUBLISHED_STEPS[recipe]
        self.state: dict[str, dict[str, Any]] = defaultdict(dict)
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)
        self.hidden: dict[str, Tensor] = {}
        adam_groups = []
        for name, weight in model.named_parameters():
            if kind_of(name) != "hidden":
                decay = 0.001 if recipe == "muon" else 0
                adam_groups.append({"params": [weight], "name": name, "betas": (0.8, 0.95), "weight_decay": decay})
            elif recipe == "adamw":
                adam_groups.append({"params": [weight], "name": name, "betas": (0.9, 0.95), "weight_decay": 0.1})
            elif self.setup.owns(name):
                self.hidden[name] = weight
                if recipe == "newton":
                    model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(partial(self.see, name))
        self.adam = torch.optim.AdamW(adam_groups, eps=1e-10, fused=next(model.parameters()).is_cuda or None)

    def see(self, name: str, layer: nn.Module, args: tuple[Tensor]) -> None:
        if torch.is_grad_enabled() and (self.t + 1) % 64 == 0:
            self.inputs[name].append(args[0].detach().flatten(0, -2))

    def rate_and_decay(self, name: str) -> tuple[float, float]:
        if self.recipe == "newton":
            return NEWTON_RATES.get(".".join(name.split(".")[2:4]), (0.02, 0.025))
        return {"muon": (0.025, 0.05), "adamw": (0.0015, 0.1)}.get(self.recipe, (0.0375, 0))

    def rate(self, name: str) -> float:
        kind = kind_of(name)
        embed, head, vector = (0.7, 0.004, 0.015) if self.recipe == "muon" else (0.3, 1 / 320, 0.01)
        first = {"embed": embed, "head": head, "vector": vector, "hidden": self.rate_and_decay(name)[0]}[kind]
        if self.recipe == "contra-soft":
            return min(first, POWER_SCALES[kind] * (3105 - self.t / self.stretch) ** 1.2)
        warm = min(1, (self.t + 1) / (250 * self.stretch)) if self.recipe == "adamw" else 1
        return first * warm * min(1, (1 - self.t / self.steps) / 0.7)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.adam.param_groups:
            group["lr"] = self.rate(group["name"])
        self.adam.step()
        for name, weight in self.hidden.items():
            assert weight.grad is not None
            update = self.update(name, weight, weight.grad)
            weight.mul_(1 - self.rate(name) * self.rate_and_decay(name)[1]).sub_(update, alpha=self.rate(name))
        self.setup.exchange()
        self.t += 1

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def update(self, name: str, weight: Tensor, grad: Tensor) -> Tensor:
        state = self.state[name]
        if not state:
            state["B"] = torch.zeros_like(grad)
        if self.recipe == "newton":
            grad = self.precondition(name, grad)
        m = grad.lerp(state["B"].lerp_(grad, 0.05), 0.95)
        aspect = max(1, m.size(0) / m.size(1)) ** 0.5
        if self.recipe == "contra-soft":
            if ".mlp." in name or ".v." in name:
                m = self.soap(state, m, *((0.95, 0.55) if ".v." in name else (1, 0)))
                update_plain_bases(state, grad, self.t, period=10)
            return self.normuon_and_floor(state, aspect * self.contra_to_soft(m), weight, s_norm, 0.3825)
        polar = self.setup.iterates(self.setup.narrow(m / (m.norm() + 1e-7)))[-1].to(m.dtype)
        if self.recipe != "contra":
            return aspect * polar
        v = unit_vector(torch.ones_like(m[0]))
        for _ in range(5):
            v = unit_vector(m.T @ unit_vector(m @ v))
        u = unit_vector(polar - 0.2 * m / (m @ v).norm().clamp(min=1e-10)) * aspect * polar.norm()
        return self.normuon_and_floor(state, u, weight, torch.norm, 0.35)

    def contra_to_soft(self, m: Tensor) -> Tensor:
        t = self.t / self.stretch
        iterates = self.setup.iterates(self.setup.narrow(m / s_norm(m).clamp(min=1e-7)))
        size = s_norm(iterates[-1].to(m.dtype))

        def fit(y: Tensor) -> Tensor:
            return y * (size / s_norm(y).clamp(min=1e-10))

        contra = fit(iterates[-1].to(m.dtype) - 0.2 * max(0, 1 - t / 2000) * iterates[0])
        again = self.setup.iterates(self.setup.narrow(m / s_norm(m).clamp(min=1e-7)), count=11)
        soft = torch.zeros_like(m)
        for share, iterate in zip(PUBLISHED_SOFT, again, strict=True):
            soft.add_(iterate, alpha=share)
        return fit(contra.lerp(fit(soft), min(max((t - 2500) / 510, 0), 0.8)))

    @staticmethod
    def normuon_and_floor(state: dict[str, Any], u: Tensor, weight: Tensor, norm: Any, floor: float) -> Tensor:
        v = u.square().mean(1 if u.size(0) >= u.size(1) else 0, keepdim=True)
        state["N"] = 0.95 * state.get("N", 0) + 0.05 * v
        even = u / state["N"].clamp(min=1e-10).sqrt()
        u = even * (norm(u) / norm(even).clamp(min=1e-10))
        return u * (floor * weight.norm() / u.norm().clamp(min=1e-10)).clamp(min=1)

    def soap(self, state: dict[str, Any], m: Tensor, blend: float, floor: float) -> Tensor:
        if self.t == 0:
            return m
        p = state["QL"].T @ m @ state["QR"]
        d = state["V"].lerp_(p.square(), 0.1).clamp(min=1e-16).sqrt()
        if floor:
            d = d.maximum(floor * d.square().mean().sqrt())
        n = m.lerp(state["QL"] @ (p / d) @ state["QR"].T, blend)
        return n * (s_norm(m) / s_norm(n).clamp(min=1e-10))

    def precondition(self, name: str, grad: Tensor) -> Tensor:
        state, blocks = self.state[name], 4 if "mlp.proj" in name else 1
        eye = torch.eye(grad.size(1) // blocks, dtype=grad.dtype, device=grad.device)
        state.setdefault("K", [0.001 * eye] * blocks)
        state.setdefault("P", [eye] * blocks)
        if (self.t + 1) % 64 == 0:
            for block, z in enumerate(torch.cat(self.inputs.pop(name)).chunk(blocks, dim=1)):
                k = state["K"][block] = state["K"][block].lerp(z.T @ z / len(z), 0.05)
                state["P"][block] = torch.linalg.inv(k + (0.2 * k.trace() / len(k) + 1e-8) * eye)
        return torch.cat([g @ p for g, p in zip(grad.chunk(blocks, dim=1), state["P"], strict=True)], dim=1)
