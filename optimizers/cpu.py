"""Quicker routes to the same results on a CPU. A script for GPUs leaves out every `@cpu.shortcut` line."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

BAND_ROWS = 192
PANELS_ABOVE_SIDE, PANEL_COLUMNS = 1024, 128


def shortcut(route: Callable[..., Any]) -> Callable[[Function], Function]:
    """Try `route` first. It takes the function's arguments, and returns None where it does not apply."""

    def decorate(plain: Function) -> Function:
        @wraps(plain)
        def either(*arguments: Any, **named: Any) -> Any:
            result = route(*arguments, **named)
            return plain(*arguments, **named) if result is None else result

        return cast(Function, either)

    return decorate


def pays_to_band(x: Tensor) -> bool:
    """Arithmetic is the whole cost of a large product on a CPU, and a symmetric one needs only half of it."""
    return x.is_cpu and not torch.compiler.is_compiling() and x.size(-2) > 2 * BAND_ROWS


def symmetric_blocks(x: Tensor, y: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """The rows, columns and values of blocks that tile a symmetric XY. Only the lower ones are multiplied."""
    for top in range(0, x.size(-2), BAND_ROWS):
        rows, above, up_to = slice(top, top + BAND_ROWS), slice(top), slice(top + BAND_ROWS)
        band = x[..., rows, :] @ y[..., up_to]
        yield rows, up_to, band
        yield above, rows, band[..., above].mT


def product_in_bands(x: Tensor, y: Tensor) -> Tensor | None:
    if not pays_to_band(x):
        return x.bmm(y) if x.ndim == 3 else None  # `@` wraps it in views, which cost more than a small product
    product = x.new_empty(*x.shape[:-1], x.size(-2))
    for rows, columns, block in symmetric_blocks(x, y):
        product[..., rows, columns] = block
    return product


def quadratic_in_bands(square: Tensor, b: float, c: float) -> Tensor | None:
    product = product_in_bands(square, square.mT) if pays_to_band(square) else None
    return None if product is None else product.mul_(c).add_(square, alpha=b)


def lerp_in_bands_(mean: Tensor, x: Tensor, weight: float | Tensor) -> Tensor | None:
    if not pays_to_band(x):
        return None
    for rows, columns, block in symmetric_blocks(x, x.mT):
        mean[..., rows, columns].lerp_(block, weight)
    return mean


def householder_q_by_panels(z: Tensor) -> Tensor | None:
    """Q of Z = QR, with each panel's reflectors applied as I − V·T·Vᵀ: in large products, which a CPU does fastest.

    T⁻¹ is the strict upper triangle of VᵀV, with 1/τ on its diagonal. It uses up `z`.
    """
    if not (z.is_cpu and z.size(-1) > PANELS_ABOVE_SIDE):
        return None
    panels = []
    for top in range(0, z.size(-1), PANEL_COLUMNS):
        v, tau = torch.geqrf(z[:, top:, top : top + PANEL_COLUMNS])
        v.tril_(-1).diagonal(dim1=-2, dim2=-1).fill_(1)
        scaled = tau[..., None] * v.mT
        t_vt = torch.linalg.solve_triangular(scaled @ v, scaled, upper=True, unitriangular=True)
        rest = z[:, top:, top + PANEL_COLUMNS :]
        rest.baddbmm_(t_vt.mT, v.mT @ rest, alpha=-1)
        panels.append((top, v, t_vt))
    z.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)
    for top, v, t_vt in reversed(panels):
        corner = z[:, top:, top:]
        corner.baddbmm_(v, t_vt @ corner, alpha=-1)
    return z


def softmax_error_in_place(exp_logits: Tensor, total: Tensor, targets: Tensor) -> Tensor | None:
    """softmax − one-hot, in place, which saves memory on a GPU too. In a compiled graph a comparison is cheaper."""
    if torch.compiler.is_compiling():
        return None
    return exp_logits.div_(total).scatter_add_(-1, targets[:, None], torch.full_like(total, -1))


def run_side_by_side(work: Callable[[Any], None], stacks: list[Any], is_worth_threads: bool) -> None:
    """Give each core stacks of its own, if there are enough: eigh and QR scale far better that way."""
    cores = torch.get_num_threads()
    if not is_worth_threads or cores == 1 or len(stacks) < 2 * cores:
        for stack in stacks:
            work(stack)
        return
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(torch.no_grad()(work), stacks))
    finally:
        torch.set_num_threads(cores)  # the workers also changed the default for new threads
