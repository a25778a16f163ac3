"""Whiten the update by the covariance of its own noise, in place of a polar step (@congxie1108)."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimizers import cpu
from optimizers.matrices import frobenius, identities, lerp_to_gram_, off_zero, tf32_allowed
from optimizers.schedules import Schedule, Setting
from optimizers.stage import (
    MOMENTUM,
    RESIDUAL,
    Backend,
    Stage,
    State,
    Step,
    check_counts,
    check_decay_rates,
    check_not_negative,
)

# (a, b, c) of each round; the last is repeated.
ROOT_ROUNDS = (
    (3.85003, -10.8539, 8.61893), (1.80992, -0.587778, 0.0647852), (1.50394, -0.594516, 0.121161),
    (45 / 32, -9 / 16, 5 / 32),
)  # fmt: skip
ROOT_SAFETY = 1.0001
TF32_ABOVE = 1024


def make_tf32_product() -> Callable[[Tensor, Tensor], Tensor]:
    """An operator, since a compiled graph cannot otherwise allow TF32 for some of its products only."""

    def product(x: Tensor, y: Tensor) -> Tensor:
        with tf32_allowed():
            return x @ y

    namespace = re.sub(r"\W", "_", f"tf32_{__name__}")  # a script's copy must not replace the library's
    registered = torch.library.custom_op(f"{namespace}::product", product, mutates_args=())
    registered.register_fake(lambda x, y: x @ y)
    return registered


tf32_product = make_tf32_product()


def iterate_root(p: Tensor, x: Tensor, rounds: int, times: Callable[[Tensor, Tensor], Tensor], one: Any) -> Tensor:
    """P^(−1/4)·X, roughly: each round, Z = aI + bP + cP², X ← ZX and P ← Z⁴P, which goes to I."""
    for index in range(rounds):
        a, b, c = ROOT_ROUNDS[min(index, len(ROOT_ROUNDS) - 1)]
        z = a / ROOT_SAFETY * one + b / ROOT_SAFETY**5 * p + c / ROOT_SAFETY**9 * times(p, p)
        x = times(z, x)
        if index == rounds - 1:
            break
        if index < len(ROOT_ROUNDS) - 1:  # while P's least eigenvalues are near TF32's rounding, Z² could lose them
            p = times(times(z, times(times(z, p), z)), z)
        else:
            p = times(times(square := times(z, z), p), square)
    return x


def root_by_eigenvalues(p: Tensor, x: Tensor, rounds: int, backend: Backend) -> Tensor | None:
    if backend != "eigen":
        return None
    values, vectors = torch.linalg.eigh(p.double())
    gains = iterate_root(values, torch.ones_like(values), rounds, operator.mul, 1)
    vectors = vectors.to(x.dtype)
    return vectors @ (vectors.mT @ x * gains[..., None].to(x.dtype))


@cpu.shortcut(root_by_eigenvalues)
def root_by_products(p: Tensor, x: Tensor, rounds: int, backend: Backend) -> Tensor:
    times = tf32_product if p.size(-1) > TF32_ABOVE else torch.bmm
    return iterate_root(p, x, rounds, times, off_zero(identities(p, size=p.size(-1))))


def inverse_fourth_root(square: Tensor, x: Tensor, rounds: int, damping: Setting, backend: Backend) -> Tensor:
    ridge = damping * square.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]
    p = (square + square.mT) / 2 + ridge * identities(square, size=square.size(-1))
    # In float32 the squares of an early covariance would underflow, and the iteration would diverge.
    size = torch.linalg.vector_norm(p, dim=(-2, -1), keepdim=True, dtype=torch.float64).add(1e-20).to(p.dtype)
    return root_by_products(p / size, x, rounds, backend) * size**-0.25


@dataclass(frozen=True)
class Shampoo(Stage):
    """L^(−1/4)·D·R^(−1/4), rescaled to the norm sqrt(out), where L = mean(TTᵀ) and R = mean(TᵀT).

    T is the `Residual`, or else D. Each side is damped by `damping` times its mean diagonal, and its root is
    `rounds` rounds of `iterate_root`. As published, GPUs use TF32 for a side of over 1024.
    """

    rounds: Setting = 8
    beta: Setting = 0.8
    damping: Setting = 0.01

    branches_on = ("rounds",)

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta)
        check_not_negative(self, damping=self.damping)
        check_counts(rounds=1 if isinstance(self.rounds, Schedule) else self.rounds)

    def init_state(self, weight: Tensor) -> State:
        count, rows, columns = weight.shape
        return {
            "left_noise": weight.new_zeros(count, rows, rows),
            "right_noise": weight.new_zeros(count, columns, columns),
        }

    def direction(self, update: Tensor, step: Step) -> Tensor:
        noise = step.notes.get(RESIDUAL, update)
        for key, side in (("left_noise", noise), ("right_noise", noise.mT)):
            lerp_to_gram_(step.state[key], side, 1 - self.beta)
            update = inverse_fourth_root(step.state[key], update, round(self.rounds), self.damping, step.backend).mT
        return update * (update.size(-2) ** 0.5 / frobenius(update).clamp(min=1e-20))


@dataclass(frozen=True)
class Residual(Stage):
    """Note T = D/(1 − μ + μκ) − share · G for `Shampoo`, where κ ← lerp(κ, 1, 1 − μ) corrects the momentum's bias.

    It goes after the momentum, which made D. `Soap` and `TrustGate` map T as they map D.
    """

    share: Setting = 0.375

    feeds = (Shampoo,)

    def init_state(self, weight: Tensor) -> State:
        return {"momentum_mass": weight.new_zeros(len(weight), 1, 1)}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        momentum = step.notes.get(MOMENTUM, 0)
        mass = step.state["momentum_mass"].mul_(momentum).add_(1 - momentum)
        step.notes[RESIDUAL] = update / (1 - momentum + momentum * mass).clamp(min=1e-20) - self.share * step.grad
        return update
