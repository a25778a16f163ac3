"""Twelve recipes written the obvious way: one matrix at a time, in float64, with none of the project's code."""

import math
from collections import defaultdict

import torch

NS12 = [(2, -1.5, 0.5)] * 12
EXPRESS = [
    (8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250), (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985), (1.8726, -1.2307, 0.3585), (1.8564, -1.2132, 0.3568), *[(1.875, -1.25, 0.375)] * 5,
]  # fmt: skip
LENGTHS = {
    "toner": (3250, 3250), "normuon": (3300, 3250), "muonh": (3250, 3250), "muloco": (3210, 3210),
    "aurora": (3200, 3175), "ema-nesterov": (3150, 3125), "kl-soap": (3040, 3040), "muown": (3090, 3075),
    "dynmuon": (3200, 3175), "pmuon": (3250, 3225), "sinksoap": (3125, 3090), "shampoo": (3375, 3375),
}  # fmt: skip
HIDDEN_RATES = {
    "toner": 0.035355, "normuon": 0.035, "muonh": 0.018, "muloco": 0.018, "aurora": 0.0375, "ema-nesterov": 0.035,
    "kl-soap": 0.018, "muown": 0.00325, "dynmuon": 0.02, "pmuon": 0.035, "sinksoap": 0.04, "shampoo": 0.01,
}  # fmt: skip
AUXILIARY = {  # the rates of the embedding, the head and the vectors; β₂; the decay
    "toner": (0.7, 0.004, 0.015, 0.96464, 0.001),
    "muonh": (0.91, 0.0064, 0.0195, 0.95, 0.001),
    "muown": (0.6, 0.009375, 0.03, 0.95, 0),
}


def polar(m, rounds=NS12):
    left, sigma, right = torch.linalg.svd(m / (m.norm() + 1e-7), full_matrices=False)
    for a, b, c in rounds:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return left * sigma @ right


def aspect(m):
    return max(1, m.size(0) / m.size(1)) ** 0.5


def mean(s, key, new, beta):
    s[key] = beta * s[key] + (1 - beta) * new
    return s[key]


def nesterov(s, g):
    return 0.05 * g + 0.95 * mean(s, "B", g, 0.95)


def summed_nesterov(s, g):
    s["B"] = 0.95 * s["B"] + g
    return g + 0.95 * s["B"]


def adam(s, g, beta1, beta2, eps):
    s["n"] += 1
    first, second = mean(s, "m", g, beta1) / (1 - beta1 ** s["n"]), mean(s, "v", g * g, beta2) / (1 - beta2 ** s["n"])
    return first / (second.sqrt() + eps)


def sized(x, norm, least=1e-10):
    return x * norm / x.norm().clamp(min=least)


def even_neurons(s, u, least=1e-10):
    squares = mean(s, "neurons", u.square().mean(int(u.size(0) >= u.size(1)), keepdim=True), 0.95)
    return sized(u / squares.clamp(min=least).sqrt(), u.norm())


def on_sphere(w, u, rate):
    return sized(w - rate * sized(u, w.norm()), w.norm())


def rows(x):
    return x.norm(dim=1, keepdim=True)


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def spectral_map(symmetric, function):
    values, vectors = torch.linalg.eigh(symmetric)
    return vectors * function(values) @ vectors.T


class PlainRecord:
    """`step` maps named weights to new ones. `inputs` has each hidden layer's `[sequences, positions, in]`."""

    def __init__(self, name, steps):
        self.name, self.steps, self.length = name, steps, LENGTHS[name][0]
        self.state, self.qr = defaultdict(lambda: defaultdict(float)), lambda z, name, side: torch.linalg.qr(z).Q

    def heat(self, t, is_hidden):
        now = t * self.length / self.steps
        if self.name == "kl-soap":
            fraction, floor = (1, 0.017) if is_hidden else (0.4, 0.04)
            return floor + (1 - floor) * min(1, (1 - now / 3125) / fraction) ** 1.5
        if self.name == "muown":
            return min(1, (1 - now / 3165) / 0.7) ** 0.9
        fraction = {"muonh": (0.85, 1), "muloco": (0.4, 1)}.get(self.name, (0.7, 0.7))[is_hidden]
        return min(1, (1 - t / self.steps) / fraction)

    def step(self, t, weights, grads, inputs):
        """The weights that validation sees, and those that the next gradient is taken at."""
        self.t, self.now, self.inputs, shown, trained = t, t * self.length / self.steps, inputs, {}, {}
        for self.key, w in weights.items():
            s, g = self.state[self.key], grads[self.key]
            if self.key in inputs:
                rate = HIDDEN_RATES[self.name] * self.heat(t, True)
                new = getattr(self, self.name.replace("-", "_"))(s, w, g, rate)
            else:
                *rates, beta2, decay = AUXILIARY.get(self.name, (0.3, 1 / 320, 0.01, 0.95, 0))
                rate = rates[{"embed.weight": 0, "proj.weight": 1}.get(self.key, 2)] * self.heat(t, False)
                new = (1 - rate * decay) * w - rate * adam(s, g, 0.8, beta2, 1e-10)
            shown[self.key] = trained[self.key] = self.outer_step(s, w, new) if self.name == "muloco" else new
            if self.name == "ema-nesterov":
                velocity, s["last"] = mean(s, "E", new - s.get("last", w), 0.99), new
                trained[self.key] = new + 0.6 * self.heat(t, False) * velocity * (499 <= self.now < 2399)
        return shown, trained

    def outer_step(self, s, old, new):
        start = s.setdefault("A", old)
        if (self.steps - self.t - 1) % 30:
            return new
        s["outer"] = 0.5 * s["outer"] + 0.7 * (new - start)
        s["A"] = start + 0.7 * (new - start) + 0.5 * s["outer"]
        return s["A"]

    def toner(self, s, w, g, rate):
        z = self.inputs[self.key]
        z = z[:, [at for at in range(z.size(1)) if at < 32 or at % 16 == 1]].flatten(0, 1)
        c = mean(s, "C", z.T @ z / len(z), 0.95)
        half, quarter, eighth = (
            spectral_map(c, lambda v, q=q: (v.clamp(min=0) / v.mean().clamp(min=1e-30) + 0.001) ** -q)
            for q in (0.5, 0.25, 0.125)
        )
        u = aspect(w) * polar(nesterov(s, g) @ half) @ sized(eighth, len(c) ** 0.5)
        return w - rate * 0.05 * w @ quarter / quarter.diag().mean() - rate * u

    def normuon(self, s, w, g, rate):
        return (1 - 0.025 * rate) * w - rate * even_neurons(s, aspect(w) * polar(nesterov(s, g)))

    def muonh(self, s, w, g, rate):
        return on_sphere(w, polar(nesterov(s, g)), rate)

    def muloco(self, s, w, g, rate):
        return on_sphere(w, even_neurons(s, aspect(w) * polar(nesterov(s, g))), rate)

    def ema_nesterov(self, s, w, g, rate):
        return (1 - 0.025 * rate) * w - rate * aspect(w) * polar(nesterov(s, g))

    def aurora(self, s, w, g, rate):
        m = nesterov(s, g)
        z = m.T if m.size(0) < m.size(1) else m
        if m.size(0) != m.size(1):
            z = z / rows(z).clamp(min=1e-7)
            z = z / rows(polar(z)).clamp(min=1e-7)
        x, v = polar(z.T if m.size(0) < m.size(1) else z), sized(torch.ones_like(m[0]), 1)
        for _ in range(5):
            v = sized(m.T @ sized(m @ v, 1), 1)
        u = sized(x - 0.2 * m / (m @ v).norm().clamp(min=1e-10), aspect(w) * x.norm())
        return w - rate * (sized(u, 0.35 * w.norm()) if u.norm() < 0.35 * w.norm() else u)

    def kl_soap(self, s, w, g, rate):
        out, width = g.shape
        if self.t == 0:
            s.update(L=g @ g.T / width, R=g.T @ g / out, l=0.1 * eye(out).diag(), r=0.1 * eye(width).diag())
            s.update(QL=torch.linalg.eigh(s["L"])[1].flip(1), QR=torch.linalg.eigh(s["R"])[1].flip(1))
            return w
        left, right, old_l, old_r = s["QL"], s["QR"], s["l"][:, None], s["r"]
        p = left.T @ g @ right
        u = left @ (mean(s, "B", p, 0.95) / (mean(s, "V", p * p, 0.9).sqrt() + 1e-8)) @ right.T
        x, y = g @ right / old_r.sqrt(), left.T @ g / old_l.sqrt()
        s["l"] = mean(s, "l", (p * p / old_r).mean(1), 0.9).clamp(min=6.25e-8)
        s["r"] = mean(s, "r", (p * p / old_l).mean(0), 0.9).clamp(min=6.25e-8)
        s["QL"] = self.qr(mean(s, "L", x @ x.T / width, 0.9) @ left, self.key, "left")
        s["QR"] = self.qr(mean(s, "R", y.T @ y / out, 0.9) @ right, self.key, "right")
        s["B"] = s["QL"].T @ left @ s["B"] @ right.T @ s["QR"]
        return on_sphere(w, u, rate)

    def muown(self, s, w, g, rate):
        if self.t == 0:
            s["g"] = s["first"] = rows(w).where(rows(w) > 1e-12, 0.33**0.5)
        last = 8.32 if "mlp.proj" in self.key else 2.496
        length, d = s["first"] + (last - s["first"]) * (max(self.now - 1, 0) / 3164) ** 1.2, w / s["g"]
        h = (g * d).sum(1, keepdim=True)
        x = polar(summed_nesterov(s, s["g"] / length * (g - h * d)), EXPRESS)
        z = length * d - rate * 0.2 * max(w.shape) ** 0.5 * x
        s["g"] = s["g"] - rate * adam(s, h, 0.9, 0.95, 1e-8)
        return s["g"] * z / rows(z).clamp(min=1e-12)

    def dynmuon(self, s, w, g, rate):
        p = -0.25 + 0.5 / (1 + math.exp((self.t / self.steps - 0.04) / 0.04))
        m = summed_nesterov(s, g / 524288)
        size, is_tall = m.norm() + 1e-7, m.size(0) > m.size(1)
        n = (m.T if is_tall else m) / size
        e = n @ n.T - eye(len(n))
        u = aspect(w) * size**p * (eye(len(n)) + p / 2 * e + p / 4 * (p / 2 - 1) * e @ e) @ polar(n)
        return (1 - 0.025 * rate) * w - rate * (u.T if is_tall else u)

    def pmuon(self, s, w, g, rate):
        m, factors = nesterov(s, g), []
        for side, square in (("L", m @ m.T), ("R", m.T @ m)):
            s[side] = 0.95 * s[side] + square
            c = square + 0.95 * s[side] + 1e-6 * eye(len(square))
            s["Q" + side] = q = torch.linalg.qr(c @ s.get("Q" + side, eye(len(c)))).Q
            d = (q.T @ c @ q).diag().clamp(min=1e-6) ** -0.3
            factors.append(q * d @ q.T * len(c) ** 0.5 / (d.norm() + 1e-6))
        return (1 - 0.025 * rate) * w - rate * aspect(w) * polar(factors[0] @ m @ factors[1])

    def sinksoap(self, s, w, g, rate):
        (out, width), m = g.shape, nesterov(s, g)
        left = torch.linalg.eigh(mean(s, "L", g @ g.T, 0.95) + 1e-8 * eye(out))[1]
        right = torch.linalg.eigh(mean(s, "R", g.T @ g, 0.95) + 1e-8 * eye(width))[1]
        a, c = left.T @ m @ right, torch.ones_like(g[0])
        for _ in range(10):
            r = 1 / out / ((a * a + 1e-8) @ c + 1e-8)
            c = 1 / width / ((a * a + 1e-8).T @ r + 1e-8)
        u = sized(left @ (r.sqrt()[:, None] * a * c.sqrt()) @ right.T, out**0.5)
        return (1 - 0.025 * rate) * w - rate * (u if out == width else even_neurons(s, u, 1e-20))

    def shampoo(self, s, w, g, rate):
        hat = 1 - 0.9 ** (self.t + 1)
        left, right = (
            spectral_map(mean(s, side, square, 0.9) / hat, lambda v: (v**-0.25).where(v > 0, 0))
            for side, square in (("L", g @ g.T), ("R", g.T @ g))
        )
        n = left @ (mean(s, "B", g, 0.9) / hat) @ right
        return (1 - 0.1 * rate) * w - rate * n * adam(s, g, 0.9, 0.9, 1e-15).norm() / (n.norm() + 1e-16)
