"""Newton-Muon for any model: the hooks, and the covariance that each layer keeps."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.engine.optimizer import upcast
from optimizers.stage import RecipeError, Stage, State, Step, check_counts
from optimizers.stages.covariance import InputTap, SumsInBackward, input_reader, input_sums, no_inputs_seen, sum_taps
from optimizers.stages.newton import Newton
from optimizers.torch_optim.distributed import (
    GradCheck,
    all_reduce,
    distribute_like,
    from_local,
    full_tensor,
    is_dtensor,
    to_local,
)
from optimizers.torch_optim.groups import check_range
from optimizers.torch_optim.methods import mixture
from optimizers.torch_optim.optimizer import Parameters, SpectralOptimizer, StepPlan
from optimizers.torch_optim.routing import is_conv1d_of_transformers, is_linear
from optimizers.torch_optim.stacks import ParamInfo, ParamStack

STATE_KEYS = ("covariance", "inverse_covariance")
# A block of the covariance is at most this wide: 64 MB, and as much for its inverse.
MAX_BLOCK_WIDTH = 4096


def default_blocks(outputs: int, inputs: int, shapes: set[tuple[int, int]]) -> int:
    """An MLP's second layer has blocks of the model's width, as in the paper. Others are cut only if very wide."""
    fewest = inputs // outputs if (inputs, outputs) in shapes and inputs >= 4 * outputs and not inputs % outputs else 1
    return next(
        count for count in range(fewest, inputs + 1) if not inputs % count and inputs <= count * MAX_BLOCK_WIDTH
    )


class SumsCache:
    """`input_sums` that remembers its last result: layers that read one input are backpropagated one after another."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.last: tuple[object, Tensor, tuple[Tensor, Tensor]] | None = None

    def __call__(self, inputs: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        key = (inputs.data_ptr(), inputs._version, inputs.shape, inputs.stride(), like.shape)
        if self.last is None or self.last[0] != key:
            with torch.autocast(inputs.device.type, enabled=False):
                self.last = (key, inputs.detach(), input_sums(inputs, like))  # held, so its address is not reused
        return self.last[2]


class AnyModelTap(InputTap):
    """Adds what a recipe's model never does: a call by keyword, a move to another device, and `model.zero_grad()`."""

    def __init__(self, parameter: Tensor, blocks: int, width: int, cache: SumsCache) -> None:
        super().__init__(parameter, blocks, width)
        self.parameter, self.cache = parameter, cache

    def hook_with_kwargs(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_measuring():
            return None
        inputs = args[0] if args else next(iter(kwargs.values()))
        cache = None  # a compiler finds repeated products by itself
        if not torch.compiler.is_compiling():
            cache = self.cache
            if not is_dtensor(self.parameter) and self.parameter.grad is None:
                self.arm(True)  # the earlier passes were dropped, as after a GradScaler's overflow
        dummies = self.products.to(inputs.device), self.tokens.to(inputs.device)
        tapped = SumsInBackward.apply(inputs, *dummies, self.stride, cache)
        if args:
            return (tapped, *args[1:]), kwargs
        return args, {**kwargs, next(iter(kwargs)): tapped}


class Preconditioner:
    """One weight's `Newton` stage, with hooks on the layers that use the weight. They are removed when it is freed."""

    def __init__(self, parameter: Tensor, layers: list[nn.Module], stage: Newton, cache: SumsCache) -> None:
        self.parameter, self.stage, self.transposed = parameter, stage, is_conv1d_of_transformers(layers[0])
        self.inputs = parameter.size(0 if self.transposed else 1)
        self.tap = AnyModelTap(parameter, stage.blocks, self.inputs // stage.blocks, cache)
        for layer in layers:
            weakref.finalize(self, layer.register_forward_pre_hook(self.tap.hook_with_kwargs, with_kwargs=True).remove)

    def is_due(self, t: int) -> bool:
        return self.stage.measurement().due(t)

    def sums_over_ranks(self, process_groups: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Each layer has its own collective, since one for all would copy every layer's sums at once."""
        [products], [tokens] = sum_taps([self.tap], lambda x: all_reduce(x.to(self.parameter.device), process_groups))
        return products, tokens

    def to_stored(self, state: State) -> State:
        """The stage's blocks as `[inputs, width]`, sharded by rows under FSDP2."""
        return {key: distribute_like(value.flatten(0, 2), self.parameter, axis=0) for key, value in state.items()}

    def from_stored(self, stored: Mapping[str, Tensor], keys: Sequence[str] = STATE_KEYS) -> State:
        return {key: full_tensor(stored[key]).view(1, *self.tap.products.shape) for key in keys}

    def initial_state(self) -> State:
        return self.to_stored(self.stage.init_state(self.tap.tokens.detach().expand(1, 1, self.inputs)))

    def apply(self, grad: Tensor, stored: Mapping[str, Tensor]) -> Tensor:
        """This rank's part of G·P. It needs the other parts only if G is sharded along the inputs."""
        placements = getattr(self.parameter, "placements", ())
        needs_whole = any(placement.is_shard(0 if self.transposed else 1) for placement in placements)
        grad = upcast(full_tensor(from_local(grad, self.parameter)) if needs_whole else grad)
        oriented = (grad.T if self.transposed else grad)[None]
        step = Step(oriented, oriented, oriented, self.from_stored(stored, ["inverse_covariance"]), "float32")
        result = self.stage.direction(oriented, step)[0]
        result = result.T if self.transposed else result
        return to_local(distribute_like(result.contiguous(), self.parameter)) if needs_whole else result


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
        self.sums_cache = SumsCache()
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

    def make_plan(self, signature: list[object]) -> StepPlan | None:
        self.install()
        return super().make_plan(signature)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # `load_state_dict` calls this too, and then the hooks must stay
        vars(self).setdefault("preconditioners", {})
        vars(self).setdefault("sums_cache", SumsCache())
        self.install()
        self.arm()

    def layers_to_hook(self) -> dict[Tensor, list[nn.Module]]:
        """For each weight whose inputs can be measured, the layers that read those inputs."""
        assert self.model is not None
        # MultiheadAttention uses the weight of its output layer without calling it.
        uncalled = [layer.out_proj for layer in self.model.modules() if isinstance(layer, nn.MultiheadAttention)]
        by_path = dict(self.model.named_modules())
        readers = {layer: input_reader(by_path, path) for path, layer in by_path.items()}
        return {
            parameter: [readers[place.layer] for place in tied]
            for parameter, tied in self.places().items()
            if all(place.is_layer_weight and is_linear(place.layer) and place.layer not in uncalled for place in tied)
        }

    def install(self) -> None:
        """Hook the layers that lack hooks. Those in place stay, since a compiled model would ignore new ones."""
        layers, names, kept = self.layers_to_hook(), self.names(), {}
        sides = {p: (p.size(1), p.size(0)) if is_conv1d_of_transformers(layers[p][0]) else p.shape for p in layers}
        shapes = {(rows, columns) for rows, columns in sides.values()}
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["adamw"] or parameter not in layers:
                    continue
                outputs, inputs = sides[parameter]
                blocks = group["blocks"] or default_blocks(outputs, inputs, shapes)
                if inputs % blocks:
                    raise RecipeError(f"the {inputs} inputs of {names[parameter]} do not divide into {blocks} blocks")
                stage = Newton(group["period"], blocks, group["beta"], group["ridge"])
                found = self.preconditioners.get(parameter)
                if found is None or found.stage.blocks != blocks:
                    found = Preconditioner(parameter, layers[parameter], stage, self.sums_cache)
                    found.tap.arm(found.is_due(self.steps_taken))
                found.stage, kept[parameter] = stage, found
        self.preconditioners = kept

    def repr_suffix(self, parameter: Tensor) -> str:
        if parameter not in self.preconditioners:
            matrices = {p for group in self.param_groups if not group["adamw"] for p in group["params"]}
            return ", as plain Muon" if parameter in matrices else ""
        blocks = self.preconditioners[parameter].stage.blocks
        return f", covariance in {blocks} blocks" if blocks > 1 else ""

    def arm(self) -> None:
        """Drop the sums so far, and switch on the hooks whose refresh is due at the next step."""
        self.sums_cache.clear()
        for parameter, preconditioner in self.preconditioners.items():
            preconditioner.tap.arm(parameter.requires_grad and preconditioner.is_due(self.steps_taken))

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.arm()

    def take_step(self, plan: StepPlan) -> None:
        super().take_step(plan)
        if any(preconditioner.tap.armed for preconditioner in self.preconditioners.values()):
            self.read_grad_check()  # if this step did not count, its refresh is due again
        self.arm()

    def before_update(self, plan: StepPlan, check: GradCheck) -> None:
        hooked = [info for info in plan.infos if info.parameter in self.preconditioners]
        due = [info for info in hooked if self.preconditioners[info.parameter].is_due(self.steps_taken - 1)]
        if due:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.refresh(due, plan, check)
            for warning in caught:
                self.warn_once(str(warning.message), str(warning.message).removeprefix("Newton-Muon: "))

    def stacked_grad(self, stack: ParamStack, grads: Sequence[Tensor | None]) -> Tensor:
        return stack.stack_grads([self.precondition(info.parameter, grads[info.index]) for info in stack.infos])

    def stored_state(self, preconditioner: Preconditioner) -> State:
        parameter = preconditioner.parameter
        state, wanted = self.state[parameter], (preconditioner.inputs, preconditioner.tap.products.size(1))
        if "covariance" not in state:
            state.update(preconditioner.initial_state())
        for key in STATE_KEYS:
            if state[key].shape != wanted:
                raise RecipeError(f"a saved {key} has the shape {list(state[key].shape)}, not {list(wanted)}")
            if is_dtensor(state[key]) != is_dtensor(parameter):
                state[key] = distribute_like(state[key], parameter, axis=0)
            state[key] = state[key].to(parameter.device)
        return state

    def precondition(self, parameter: Tensor, grad: Tensor | None) -> Tensor | None:
        preconditioner = self.preconditioners.get(parameter)
        if preconditioner is None or (grad is None and not is_dtensor(parameter)):
            return grad
        if grad is None:  # under FSDP2 a rank with no gradient must still join the others' collectives
            grad = torch.zeros_like(to_local(parameter))
        return preconditioner.apply(grad, self.stored_state(preconditioner))

    def refresh(self, due: list[ParamInfo], plan: StepPlan, check: GradCheck) -> None:
        """Layers that saw the same inputs, now and before, share one covariance and one factorisation."""
        live, norms = check.live.tolist(), check.max_norms.tolist()
        # Each result comes with the new and the old covariance that gave it. The key only narrows the search.
        done: dict[tuple[object, ...], list[tuple[Tensor, Tensor, State]]] = {}
        for info in due:
            if not live[info.index]:
                continue
            preconditioner = self.preconditioners[info.parameter]
            products, tokens = preconditioner.sums_over_ranks(plan.process_groups)
            if not tokens:
                if norms[info.index]:  # torch.distributed.checkpoint takes a step of zeros, with no forward pass
                    raise no_inputs_seen(info.name)
                continue
            measured, stored = (products / tokens)[None], self.stored_state(preconditioner)
            state = preconditioner.from_stored(stored)
            before = state["covariance"]
            alike = done.setdefault((preconditioner.stage, measured.shape, measured.device, float(measured.sum())), [])
            for new, old, result in alike:
                if torch.equal(new, measured) and torch.equal(old, before):
                    stored.update(result)
                    break
            else:
                preconditioner.stage.absorb(measured.to(before.dtype), state)
                result = preconditioner.to_stored(state)
                alike.append((measured, before, result))
                stored.update(result)
            preconditioner.tap.arm(True)  # frees this layer's sums now
