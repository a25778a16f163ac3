"""`soap-muon` and `frontier` written the obvious way, at their published lengths. It shares no code with `optimizers`.

Unlike the engine, it shifts the weights in `before_gradient`, where the published scripts do.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.plain import POWER_SCALES, Setup, kind_of, s_norm, update_plain_bases

FIRST_RATES = {"embed": 0.3, "head": 1 / 320, "vector": 0.01, "hidden": 0.0375}
PLAIN_ROOT = [(3.85003, -10.8539, 8.61893), (1.80992, -0.587778, 0.0647852), (1.50394, -0.594516, 0.121161)]


def size_of(x: Tensor) -> Tensor:
    return s_norm(x).clamp(min=1e-8)


def cos(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum() / (x.norm() * y.norm()).clamp(min=1e-8)


def clip(x: float) -> float:
    return min(max(x, 0), 1)


def trust(even: Tensor, m: Tensor, grad: Tensor) -> Tensor:
    return ((cos(even, m) - 0.2) / 0.8).clamp(0, 1) * (cos(even, grad) / cos(m, grad).clamp(min=1e-8)).clamp(0, 1)


def ema(state: dict[str, Any], key: str, value: Any, beta: float) -> Any:
    state[key] = beta * state.get(key, 0) + (1 - beta) * value
    return state[key]


def rows_of(x: Tensor) -> Tensor:
    return x.norm(dim=1, keepdim=True).clamp(min=1e-8)


def brake_and_floor(u: Tensor, weight: Tensor) -> Tensor:
    a = (u * weight).sum() / weight.square().sum().clamp(min=1e-12)
    u = u - a.clamp(max=0) * weight / 2
    return u * (0.3825 * rows_of(weight) / rows_of(u)).clamp(min=1)


def pinned_step(u: Tensor, weight: Tensor, rate: float) -> Tensor:
    n = weight.norm().clamp(min=1e-8)
    radius, moved = (n - rate * (u * weight).sum() / n).clamp(min=1e-8), weight - rate * u
    return moved * (radius / moved.norm().clamp(min=1e-8)) * (1 - 0.025 * rate * (u * weight > 0).to(u.dtype))


class PlainSoapMuon:
    lookahead_end, tail, tail_rate = 1950, range(2400, 2900), 1 / 150

    def __init__(self, model: nn.Module, setup: Setup | None = None) -> None:
        self.weights = {name: weight.detach() for name, weight in model.named_parameters()}
        self.model, self.t, self.setup = model, 0, setup or Setup()
        self.state: dict[str, dict[str, Any]] = defaultdict(dict)

    def rate(self, kind: str, t: int) -> float:
        return min(FIRST_RATES[kind], POWER_SCALES[kind] * (2900 - t) ** 1.2)

    def blend(self, name: str) -> float:
        return 0 if name == "embed.weight" else 0.6

    def validated(self) -> dict[str, Tensor]:
        return {name: w.lerp(self.state[name].get("tail", w), self.blend(name)) for name, w in self.weights.items()}

    def before_gradient(self) -> None:
        for name, weight in self.weights.items():
            self.state[name]["previous"] = weight.clone()
            if 300 <= self.t < self.lookahead_end:
                weight += 0.3 * (self.rate("embed", self.t - 1) / 0.3) * self.state[name]["E"]

    def step(self) -> None:
        for name, parameter in self.model.named_parameters():
            assert parameter.grad is not None
            weight, state, kind = self.weights[name], self.state[name], kind_of(name)
            start = state.pop("restore", weight)
            if kind != "hidden":
                weight.copy_(start - self.rate(kind, self.t) * self.adam(name, parameter.grad))
            elif self.setup.owns(name):
                weight.copy_(self.hidden_step(name, start, parameter.grad, self.rate(kind, self.t)))
                update_plain_bases(state, parameter.grad, self.t, period=1)
        self.setup.exchange()
        for name, weight in self.weights.items():
            state = self.state[name]
            ema(state, "E", weight - state["previous"], 0.99)
            if self.t + 1 in self.tail:
                state["tail"] = state.get("tail", weight).lerp(weight, self.tail_rate)
        self.t += 1

    def adam(self, name: str, grad: Tensor) -> Tensor:
        state = self.state[name]
        if kind_of(name) == "vector":
            beta = 0.99 if "gains" in name else 0.9965 if "attn.proj" in name else 0.997
            return ema(state, "m", grad, 0.8) / (ema(state, "v", grad * grad, beta).sqrt() + 1e-10)
        n = state["count"] = state.get("count", 0) + 1
        m, v = ema(state, "m", grad, 0.8), ema(state, "v", grad * grad, 0.99)
        return m / (1 - 0.8**n) / ((v / (1 - 0.99**n)).sqrt() + 1e-10)

    @staticmethod
    def evened(state: dict[str, Any], x: Tensor, learn: bool) -> Tensor:
        rotated = state["QL"].T @ x @ state["QR"]
        square = ema(state, "V", rotated * rotated, 0.9) if learn else state["V"]
        return state["QL"] @ (rotated / square.clamp(min=1e-16).sqrt()) @ state["QR"].T

    def hidden_step(self, name: str, weight: Tensor, grad: Tensor, rate: float) -> Tensor:
        state, t = self.state[name], self.t
        mu = 0.85 + 0.1 * clip(t / 300) - 0.1 * clip((t - 2700) / 200)
        n = m = grad.lerp(ema(state, "B", grad, mu), mu)
        if t > 0:
            n, size = self.evened(state, m, learn=True), s_norm(m)
            n = n * (size / s_norm(n).clamp(min=1e-10))
            if "attn.proj" in name:
                n = m.lerp(n, trust(n, m, grad).clamp(0.45 * clip((1625 - t) / 250), 0.85 if t < 1625 else 1))
                n = n * (size / s_norm(n).clamp(min=1e-10))
        polar = self.setup.iterates(self.setup.narrow(n / s_norm(n).clamp(min=1e-7)))[-1].to(n.dtype)
        u = max(1, n.size(0) / n.size(1)) ** 0.5 * polar
        return pinned_step(brake_and_floor(u, weight), weight, rate)


class PlainFrontier(PlainSoapMuon):
    """For a float32 or float64 embedding, which needs no master copy."""

    lookahead_end, tail, tail_rate = 1890, range(2040, 2840), 1 / 100
    state_begins_at = (0, 1000, 2039)

    def rate(self, kind: str, t: int) -> float:
        factor = {"embed": 1, "hidden": 0.0325 / 0.0375}.get(kind, 1.5)
        return factor * min(FIRST_RATES[kind], POWER_SCALES[kind] * ((2900 if t < 1400 else 2840) - t) ** 1.2)

    def blend(self, name: str) -> float:
        return {"embed": 0, "head": 0.5, "vector": 1, "hidden": 0.8 if "blocks.0." in name else 0.55}[kind_of(name)]

    def before_gradient(self) -> None:
        super().before_gradient()
        if self.t > 2100:
            for name, weight in self.weights.items():
                self.state[name]["restore"] = weight.clone()
                weight += 0.45 * clip((self.t - 2100) / 100) * (weight - self.state[name]["tail"])

    def adam(self, name: str, grad: Tensor) -> Tensor:
        state = self.state[name]
        if name != "proj.weight" or self.t < 1000:
            return super().adam(name, grad)
        c = ema(state, "C", grad.T @ grad / len(grad), 0 if self.t == 1000 else 0.95)
        if (self.t - 1000) % 8 == 0:
            q = torch.linalg.eigh(c).eigenvectors
            j = state["Q"].T @ q if "Q" in state else q
            state.update(Q=q, m=state["m"] @ j, v=state["v"] @ (j * j))
        return super().adam(name, grad @ state["Q"]) @ state["Q"].T

    def root(self, a: Tensor, x: Tensor) -> Tensor:
        eye = torch.eye(len(a), dtype=a.dtype, device=a.device)
        torch.backends.cuda.matmul.fp32_precision = "tf32" if a.is_cuda and len(a) > 1024 else "none"  # as published
        p = (a + a.T) / 2 + 0.01 * a.diagonal().mean() * eye
        tau = p.norm() + 1e-20
        p = p / tau
        for first, second, third in PLAIN_ROOT + [(45 / 32, -9 / 16, 5 / 32)] * (7 if self.t >= 1450 else 5):
            z = first / 1.0001 * eye + second / 1.0001**5 * p + third / 1.0001**9 * p @ p
            x, p = z @ x, z @ (z @ p @ z) @ z
        torch.backends.cuda.matmul.fp32_precision = "none"
        return x * tau**-0.25

    def hidden_step(self, name: str, weight: Tensor, grad: Tensor, rate: float) -> Tensor:
        state, t = self.state[name], self.t
        mu = 0.85 + 0.1 * clip(t / 300)
        memory = ema(state, "M", grad, mu)
        if t == 1000:
            state["F"] = state["S"] = memory
        elif t > 1000:
            memory = 0.4385 * ema(state, "F", grad, 0.85) + 0.5615 * ema(state, "S", grad, 0.98)
        d = (1 - mu) * grad + mu * memory
        noise = d / (1 - mu + mu * ema(state, "kappa", 1, mu)) - 0.375 * grad
        if t > 0:
            even = self.evened(state, d, learn=True)
            k = size_of(d) / size_of(even)
            even, even_noise = k * even, k * self.evened(state, noise, learn=False)
            g = trust(even, d, grad).clamp(0.45, 0.85) if "attn.proj" in name and t < 1000 else 1
            k = size_of(d) / size_of(d.lerp(even, g))
            d, noise = k * d.lerp(even, g), k * noise.lerp(even_noise, g)
        left, right = ema(state, "SL", noise @ noise.T, 0.8), ema(state, "SR", noise.T @ noise, 0.8)
        u = self.root(right, self.root(left, d).T).T
        u = brake_and_floor(self.anneal(state, u * len(u) ** 0.5 / u.norm().clamp(min=1e-20), grad, rate), weight)
        if t < 1000 or "mlp.proj" in name:
            return pinned_step(u, weight, rate)
        moved = (weight - rate * u) * rows_of(weight) / rows_of(weight - rate * u)
        h = (grad * moved).sum(1, keepdim=True) / rows_of(weight)
        m, v, mass = ema(state, "hm", h, 0.99), ema(state, "hv", h * h, 0.99), ema(state, "hn", 1, 0.99)
        return moved * (1 - 0.04 * rate / 0.0325 * (m / mass) / ((v / mass).sqrt() + 1e-12))

    def anneal(self, state: dict[str, Any], u: Tensor, grad: Tensor, rate: float) -> Tensor:
        if (rho := max(rate / 0.0325, 0.3)) > 1 - 1e-12:
            return u
        beta, ql, qr = 0.99 if "CL" in state else 0, state["QL"], state["QR"]
        rows = (ql.T @ ema(state, "CL", grad @ grad.T, beta) @ ql).diagonal().clamp(min=1e-30).log()
        columns = (qr.T @ ema(state, "CR", grad.T @ grad, beta) @ qr).diagonal().clamp(min=1e-30).log()
        level = rows[:, None] + columns
        y = ql @ (ql.T @ u @ qr * rho ** (0.25 * ((level - level.mean()) / level.std()).clamp(-2, 2))) @ qr.T
        return y * u.norm() / y.norm().clamp(min=1e-30)


PLAIN_BEST = {"soap-muon": PlainSoapMuon, "frontier": PlainFrontier}
