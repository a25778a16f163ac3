"""The parts that compare each fast path with a plain one in higher precision."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.contenders import Contender, Ours, baseline_for, batches_of
from benchmarks.plain import PUBLISHED_SOFT, plain_iterates
from benchmarks.report.setting import Bench
from optimizers import ContraMuon, Mixture, NewtonMuon, Spectral
from optimizers.engine.extensions import Refreshing, extensions_for
from optimizers.engine.optimizer import compiled_by_shape
from optimizers.stages.covariance import input_sums
from optimizers.stages.roots import powers_by_eigenvalues, powers_by_products
from optimizers.torch_optim.stacks import direct
from speedrun.bundle.reference import plain_loss


def error(found: Tensor, wanted: Tensor) -> float:
    return float((found.detach().double() - wanted.detach().double()).norm() / wanted.detach().double().norm())


def stir(model: torch.nn.Module) -> None:
    """No weight is zero afterwards, so every parameter has a gradient."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.5 * parameter.size(-1) ** -0.5)


def check_model(bench: Bench) -> Iterator[str]:
    """The chunked and compiled passes, against the plain model in float32."""
    ours = Ours(config := bench.short_config(), bench.device)
    yield f"attention: {ours.attention}"
    stir(ours.model)
    loss = ours.backpropagate(batch := next(batches_of(config, bench.device)))
    found = {"loss": loss} | {name: p.grad for name, p in ours.model.named_parameters() if p.grad is not None}
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        weights = {name: p.detach().clone() for name, p in ours.model.named_parameters()}
        weights["embed.weight"] = weights["embed.weight"].to(dtype)
        total = torch.zeros_like(loss)
        for inputs, targets in zip(*(part.split(4) for part in batch[0]), strict=True):
            with sdpa_kernel(SDPBackend.MATH):  # so that no fused back end is checked against itself
                summed = plain_loss(
                    {n: w.requires_grad_() for n, w in weights.items()}, inputs, targets, config.head_dim
                )
            summed.backward()
            total += summed.detach()
        references.append({"loss": total} | {name: w.grad for name, w in weights.items() if w.grad is not None})
    exact, plain = references
    errors = {name: (error(found[name], exact[name]), error(plain[name], exact[name])) for name in exact}
    yield bench.as_close("loss", *errors.pop("loss"), slack=2e-4)
    worst = max(errors, key=lambda name: errors[name][0] - 1.5 * errors[name][1])
    yield bench.as_close(f"the worst gradient, {worst}", *errors[worst], slack=5e-3)


def check_iteration(bench: Bench) -> Iterator[str]:
    """The bf16 iteration and its Gram form, on badly conditioned matrices, against float64."""
    width, run = bench.config().model_dim, compiled_by_shape(direct) if bench.compiled else direct
    torch.manual_seed(0)
    for rows, columns in ((4 * width, width), (width, 4 * width), (width, width)):
        left, _, right = torch.linalg.svd(torch.randn(rows, columns, device=bench.device).double(), full_matrices=False)
        for decades in (1, 3, 6):
            matrix = left * torch.logspace(0, -decades, width, device=bench.device) @ right
            exact, plain = (
                plain_iterates((matrix / matrix.norm()).to(dtype))[-1] for dtype in (torch.double, torch.bfloat16)
            )
            ours = run([Spectral()], matrix.new_ones(()), "bfloat16", matrix.float()[None], {}, None)[0]
            yield bench.as_close(f"{rows}×{columns}, σ over {decades} decades", error(ours, exact), error(plain, exact))
        sums = (
            zip(PUBLISHED_SOFT, plain_iterates(matrix.to(dtype)), strict=False)
            for dtype in (torch.double, torch.bfloat16)
        )
        exact, plain = (torch.stack([weight * x.double() for weight, x in terms]).sum(0) for terms in sums)
        soft = Mixture(weights=tuple(PUBLISHED_SOFT))
        ours = run([soft], matrix.new_ones(()), "bfloat16", matrix.float()[None], {}, None)[0]
        yield bench.as_close(f"{rows}×{columns}, Soft-Muon", error(ours, exact), error(plain, exact))
    z = torch.randn(8 * width, 4 * width, device=bench.device).bfloat16()
    sums_of = compiled_by_shape(input_sums) if bench.compiled else input_sums
    off = error(sums_of(z, z.new_zeros(4, width, width).float())[0][3], (last := z[:, -width:].double()).T @ last)
    bench.require(off < 1e-4, f"Newton-Muon's sums are off by {off:.1e}")
    yield f"Newton-Muon's sums are off by {off:.1e}"


def check_roots(bench: Bench) -> Iterator[str]:
    """Toner's factors by products, and by the float32 decomposition that defines them, against float64."""
    side, powers = 4 * bench.config().model_dim, (0.5, 0.25, 0.125)
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(side, side, device=bench.device).double()).Q
    for slope in (1, 2):
        values = torch.arange(1, side + 1, device=bench.device).double() ** -slope
        covariance = (basis * (values := values / values.mean()) @ basis.T).float()[None]
        ours, plain = powers_by_products(covariance, powers, 0.001), powers_by_eigenvalues(covariance, powers, 0.001)
        bench.require(ours is not None, "the Cholesky factorisation failed")
        for power, *factors in zip(powers, ours or plain, plain, strict=True):
            off, usual = (error(factor, basis * (values + 0.001) ** -power @ basis.T) for factor in factors)
            line = f"side {side}, λₖ ∝ k^−{slope}, power {power}: off by {off:.1e}, and float32's eigh by {usual:.1e}"
            bench.require(off < 5e-3, line)
            yield line


def check_update(bench: Bench, recipe: str) -> Iterator[str]:
    """The compiled, sharded update against the plain optimizer in float32, on the same gradients."""
    config = bench.short_config(recipe)
    plain = replace(config, compiled=False)
    sides: list[Contender] = [
        Ours(config, bench.device),
        baseline_for(plain, bench.device),
        baseline_for(replace(plain, bf16=False), bench.device),
    ]
    stir(sides[0].model)
    start = copy.deepcopy(sides[0].model.state_dict())
    for side in sides:
        side.model.load_state_dict(start)
        torch.manual_seed(2)
        for _ in range(
            1 if Refreshing in extensions_for(config.recipe) else 3
        ):  # after that, SOAP's bases of a null space are arbitrary
            getattr(side.optimizer, "before_gradient", lambda: None)()
            for parameter in side.model.parameters():
                grad = torch.randn(parameter.shape, device=bench.device)
                if grad.ndim == 2:  # a random square matrix is nearly singular, which makes any bf16 error a lottery
                    grad.diagonal().add_(3 * min(grad.shape) ** 0.5)
                parameter.grad = grad.bfloat16().to(parameter.dtype)
            side.update()
        side.finish()
    moves = [{name: p.float() - start[name].float() for name, p in side.model.named_parameters()} for side in sides]
    errors = {name: (error(moves[0][name], move), error(moves[1][name], move)) for name, move in moves[2].items()}
    worst = max(errors, key=lambda name: errors[name][0] - 1.5 * errors[name][1])
    yield bench.as_close(f"the worst update, {worst}", *errors[worst], slack=5e-3)


def check_classes(bench: Bench) -> Iterator[str]:
    """The torch-style classes in bf16 and compiled, against their eager float32 form."""
    width = bench.config().model_dim
    kinds: list[Any] = [ContraMuon, partial(NewtonMuon, period=2)]
    for kind in kinds:
        moves = []
        for options in ({"backend": "bfloat16", "compiled": bench.compiled}, {"backend": "float32", "compiled": False}):
            torch.manual_seed(0)
            layer = torch.nn.Linear(width, 4 * width, device=bench.device)
            optimizer, start = kind(layer, lr=0.02, **options), layer.weight.detach().clone()
            for _ in range(3):
                optimizer.zero_grad()
                outputs = layer(torch.randn(8 * width, width, device=bench.device))
                outputs.backward(torch.randn_like(outputs))
                optimizer.step()
            moves.append(layer.weight - start)
        yield f"{type(optimizer).__name__} is off by {(off := error(*moves)):.1e}"
        bench.require(off < 0.03, "that is more than bf16 explains")
