"""Newton-Muon for any model: the hooks, and the covariance that each layer keeps."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.optimizer import upcast
from optimizers.stage import RecipeError, Stage, State, Step, check_counts
from optimizers.stages.covariance import input_reader, no_inputs_seen
from optimizers.stages.newton import Newton
from optimizers.torch_optim.base import Layout, Parameters, SpectralOptimizer
from optimizers.torch_optim.batch import Batch, Member
from optimizers.torch_optim.groups import check_range
from optimizers.torch_optim.methods import mixture
from optimizers.torch_optim.routing import is_conv1d_of_transformers, is_linear
from optimizers.torch_optim.sharing import is_distributed, local_part, shaped_like, spread, whole_of
from optimizers.torch_optim.taps import LastSums, LayerTap, usual_blocks
from optimizers.torch_optim.verdict import Verdict

KEYS = ("covariance", "inverse_covariance")


class Preconditioner:
    """One weight's `Newton` stage, with hooks on the layers that use it. They leave when it does."""

    def __init__(self, parameter: Tensor, layers: list[nn.Module], stage: Newton, memory: LastSums) -> None:
        self.parameter, self.stage, self.transposed = parameter, stage, is_conv1d_of_transformers(layers[0])
        self.inputs = parameter.size(0 if self.transposed else 1)
        self.tap = LayerTap(parameter, stage.blocks, self.inputs // stage.blocks, memory)
        for layer in layers:
            weakref.finalize(self, layer.register_forward_pre_hook(self.tap.hook_any_call, with_kwargs=True).remove)

    def stored(self, state: State) -> State:
        """The blocks as `[inputs, width]`, cut by rows under FSDP2."""
        return {key: spread(value.flatten(0, 2), self.parameter, axis=0) for key, value in state.items()}

    def opened(self, stored: Mapping[str, Tensor], keys: Sequence[str] = KEYS) -> State:
        return {key: whole_of(stored[key]).view(1, *self.tap.products.shape) for key in keys}

    def first_state(self) -> State:
        return self.stored(self.stage.init_state(self.tap.tokens.detach().expand(1, 1, self.inputs)))

    def apply(self, grad: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        """This rank's part of G·P. It needs the other parts only if the inputs are cut."""
        placements = getattr(self.parameter, "placements", ())
        is_cut = any(placement.is_shard(0 if self.transposed else 1) for placement in placements)
        grad = upcast(whole_of(shaped_like(grad, self.parameter)) if is_cut else grad)
        upright = (grad.T if self.transposed else grad)[None]
        step = Step(upright, upright, upright, self.opened(stored, KEYS[1:]), "float32")
        result = self.stage.direction(upright, step)[0]
        result = result.T if self.transposed else result
        return local_part(spread(result.contiguous(), self.parameter)) if is_cut else result


class NewtonMuon(SpectralOptimizer):
    """Newton-Muon (Zhehang Du and Weijie Su): Muon on G·P, for the damped inverse P of the inputs' covariance.

    It takes a module, or parameters and `model=`. A weight that is not a linear layer's gets plain Muon.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        period: int = 16,
        beta: float = 0.95,
        ridge: float = 0.2,
        blocks: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(params, nn.Module) and options.get("model") is None:
            raise RecipeError("NewtonMuon measures the layers' inputs: pass the module, or parameters and model=")
        self.preconditioners: dict[Tensor, Preconditioner] = {}
        self.memory = LastSums()
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(
            params, settings | {"period": period, "beta": beta, "ridge": ridge, "blocks": blocks}, **options
        )
        if not self.preconditioners:
            raise RecipeError("no linear layer of this model is routed to NewtonMuon, so it would be plain Muon")

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        check_counts(period=group["period"], blocks=1 if group["blocks"] is None else group["blocks"])
        check_range("beta", group["beta"], below=1)
        check_range("ridge", group["ridge"])
        return mixture(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.install()

    def plan(self, now: list[object]) -> Layout | None:
        self.install()
        return super().plan(now)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("preconditioners", {})
        vars(self).setdefault("memory", LastSums())
        self.install()
        self.arm()

    def install(self) -> None:
        """Hook the layers that lack hooks. Those in place stay, since a compiled model would ignore new ones."""
        assert self.model is not None
        # MultiheadAttention uses the weight of its output layer without calling it.
        uncalled = [layer.out_proj for layer in self.model.modules() if isinstance(layer, nn.MultiheadAttention)]
        by_path = dict(self.model.named_modules())
        readers = {layer: input_reader(by_path, path) for path, layer in by_path.items()}
        layers = {
            parameter: [readers[place.layer] for place in tied]
            for parameter, tied in self.places().items()
            if all(place.is_layer_weight and is_linear(place.layer) and place.layer not in uncalled for place in tied)
        }
        sides = {p: (p.size(1), p.size(0)) if is_conv1d_of_transformers(layers[p][0]) else p.shape for p in layers}
        shapes, names, kept = {(rows, columns) for rows, columns in sides.values()}, self.names(), {}
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p in layers and not group["adamw"]):
                outputs, inputs = sides[parameter]
                blocks = group["blocks"] or usual_blocks(outputs, inputs, shapes)
                if inputs % blocks:
                    raise RecipeError(f"the {inputs} inputs of {names[parameter]} do not divide into {blocks} blocks")
                stage = Newton(group["period"], blocks, group["beta"], group["ridge"])
                found = self.preconditioners.get(parameter)
                if found is None or found.stage.blocks != blocks:
                    found = Preconditioner(parameter, layers[parameter], stage, self.memory)
                    found.tap.arm(stage.measurement().due(self.steps_taken))
                found.stage, kept[parameter] = stage, found
        self.preconditioners = kept

    def remark_on(self, parameter: Tensor) -> str:
        if parameter not in self.preconditioners:
            is_matrix = any(
                p is parameter for group in self.param_groups if not group["adamw"] for p in group["params"]
            )
            return ", as plain Muon" if is_matrix else ""
        blocks = self.preconditioners[parameter].stage.blocks
        return f", covariance in {blocks} blocks" if blocks > 1 else ""

    def arm(self) -> None:
        self.memory.forget()
        for one in self.preconditioners.values():
            one.tap.arm(one.parameter.requires_grad and one.stage.measurement().due(self.steps_taken))

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.arm()

    def take_step(self, layout: Layout) -> None:
        super().take_step(layout)
        if any(one.tap.armed for one in self.preconditioners.values()):
            self.read_verdict()  # a refresh that was spoilt is due again
        self.arm()

    def gradient_reader(
        self, layout: Layout, grads: Sequence[Tensor | None], verdict: Verdict
    ) -> Callable[[Batch], Tensor]:
        members = [member for member in layout.members if member.parameter in self.preconditioners]
        due = [m for m in members if self.preconditioners[m.parameter].stage.measurement().due(self.steps_taken - 1)]
        if due:
            with warnings.catch_warnings(record=True) as complaints:
                warnings.simplefilter("always")
                self.refresh(due, layout, verdict)
            for complaint in complaints:
                self.warn_once(str(complaint.message), str(complaint.message).removeprefix("Newton-Muon: "))

        def preconditioned(batch: Batch) -> Tensor:
            return batch.stack([self.precondition(member, grads[member.index]) for member in batch.members])

        return preconditioned

    def state_of(self, one: Preconditioner) -> State:
        state = self.state[one.parameter]
        if KEYS[0] not in state:
            state.update(one.first_state())
        for key in KEYS:
            if state[key].shape != (wanted := (one.inputs, one.tap.products.size(1))):
                raise RecipeError(f"a saved {key} has the shape {list(state[key].shape)}, not {list(wanted)}")
            if is_distributed(state[key]) != is_distributed(one.parameter):
                state[key] = spread(state[key], one.parameter, axis=0)
            state[key] = state[key].to(one.parameter.device)
        return state

    def precondition(self, member: Member, grad: Tensor | None) -> Tensor | None:
        one = self.preconditioners.get(member.parameter)
        if one is None or (grad is None and not is_distributed(member.parameter)):
            return grad
        # Under FSDP2 a rank with no gradient must still join the others' collectives.
        return one.apply(torch.zeros_like(local_part(one.parameter)) if grad is None else grad, self.state_of(one))

    def refresh(self, due: list[Member], layout: Layout, verdict: Verdict) -> None:
        """Layers that saw the same inputs, now and before, share one covariance and one factorisation."""
        live, norms = verdict.live.tolist(), verdict.highest.tolist()
        done: dict[tuple[object, ...], list[tuple[Tensor, Tensor, State]]] = {}
        for member in (member for member in due if live[member.index]):
            one = self.preconditioners[member.parameter]
            products, tokens = (
                dummy if dummy.grad is None else dummy.grad for dummy in (one.tap.products, one.tap.tokens)
            )
            sums = torch.cat([products.flatten(), tokens[None]]).to(member.parameter.device)
            for group in layout.voters:
                dist.all_reduce(sums, group=group)
            if not sums[-1]:
                if norms[member.index]:  # torch.distributed.checkpoint takes a step of zeros, with no forward pass
                    raise no_inputs_seen(member.name)
                continue
            measured = (sums[:-1] / sums[-1]).view(1, *products.shape)
            state = one.opened(stored := self.state_of(one))
            before = state["covariance"]
            alike = done.setdefault((one.stage, products.shape, measured.device, float(measured.sum())), [])
            same = [after for seen, held, after in alike if torch.equal(seen, measured) and torch.equal(held, before)]
            if not same:
                one.stage.absorb(measured.to(before.dtype), state)
                alike.append((measured, before, one.stored(state)))
            stored.update(same[0] if same else alike[-1][2])
            one.tap.arm(True)
