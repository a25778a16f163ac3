"""The route for any list of stages. Between steps the state is kept with its parameter; the owner only borrows it."""

import zlib
from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimizers.engine.extensions import change_state, evaluated_weight
from optimizers.engine.optimizer import compiled_by_shape, run_stages, upcast, where_live
from optimizers.noise import WORD
from optimizers.stage import Backend, RecipeError, State, is_ours
from optimizers.torch_optim.covariances import Covariances, measuring_stage, neutral_factors
from optimizers.torch_optim.distributed import Distribution, distribute_like, full_tensor, is_dtensor, to_local
from optimizers.torch_optim.stacks import ROUNDING, SAVED_AS, ParamInfo, ParamStack, StackKey, stacked

GRAD, WEIGHT = "<grad>", "<weight>"  # which no state is named


class Entry(NamedTuple):
    """One tensor of a parameter's state.

    State that has the shape of each matrix is stored as the parameter is. Other state is stored as rows.
    """

    key: str  # the stages' name for it
    part: int | None = None  # among the stacks of `Matrices.split`; None if it is for all of them
    shape: torch.Size | None = None  # as the stages see it; None if it is stored as the parameter is

    @property
    def rows(self) -> tuple[int, int] | None:
        return None if self.shape is None else (self.shape[:-1].numel(), self.shape[-1])


class ChainStack(ParamStack):
    """The owner gets the gradients, the weights, their state and any factors. It returns the weights and the state."""

    def __init__(
        self,
        key: StackKey,
        infos: list[ParamInfo],
        backend: Backend | None,
        compiled: bool | None,
        covariances: Covariances,
    ) -> None:
        super().__init__(key, infos, backend, compiled)
        assert key.matrices is not None
        self.matrices, stages, first = key.matrices, key.group.stages, infos[0].parameter
        is_eager = not self.compiled or any(stage.eager for stage in stages)
        self.run_stages = run_stages if is_eager else compiled_by_shape(run_stages)
        self.meters = {info: covariances.meters.get(info.parameter) for info in infos}
        measuring, meter = measuring_stage(stages), self.meters[infos[0]]
        self.neutral = neutral_factors(measuring, first, self.matrices.columns) if measuring and not meter else {}
        shapes = meter.shapes if meter else {}
        self.factors = {name: Entry(name, None, shape) for name, shape in shapes.items()}
        # Only `absorb` reads the covariance itself, if no stage is the user's.
        unread = "covariance" if all(is_ours(type(stage)) for stage in stages) else None
        self.lent_factors = {name: shape for name, shape in shapes.items() if name != unread}
        self.shared = measuring.shared_state if measuring else ()
        self.stateful = [stage for stage in stages if stage is not measuring or not is_ours(type(stage))]
        self.entries = self.find_entries()
        self.returned = (WEIGHT, *self.entries)
        self.stored: list[State] = []  # the dicts of `optimizer.state`
        self.seeds = self.make_seeds() if any(stage.draws for stage in stages) else None

    # ---- How the state is stored ----

    def initial_states(self, weight: Tensor) -> list[State]:
        """For each part of one parameter, all but the factors."""
        states: list[State] = []
        for part in self.matrices.split(upcast(weight)[None]):
            declared = (item for stage in self.stateful for item in stage.init_state(part).items())
            states.append({key: value for key, value in declared if key not in self.shared})
        return states

    def find_entries(self) -> dict[str, Entry]:
        blank = torch.zeros(self.key.shape, dtype=self.key.dtype, device=self.key.device)
        states, parts, entries = self.initial_states(blank), self.matrices.split(blank[None]), {}
        for key in states[0]:
            if all(state[key].shape == part.shape for state, part in zip(states, parts, strict=True)):
                entries[SAVED_AS.get(key, key)] = Entry(key)
            else:
                names = [key] if len(parts) == 1 else [f"{key}_{at}" for at in range(len(parts))]
                entries |= {name: Entry(key, at, states[at][key].shape) for at, name in enumerate(names)}
        return entries

    def pack(self, states: list[State], count: int) -> State:
        """From the stages' form to the stored one, for `count` parameters."""
        packed = {}
        for name, entry in self.entries.items():
            if entry.part is None or entry.rows is None:
                packed[name] = self.matrices.join([state[entry.key] for state in states], (count, *self.key.shape))
            else:
                packed[name] = states[entry.part][entry.key].reshape(count, *entry.rows)
        return packed

    def unpack(self, whole: State, weights: list[Tensor]) -> list[State]:
        states: list[State] = [{} for _ in weights]
        for name, (key, part, shape) in self.entries.items():
            if part is None or shape is None:
                for state, value in zip(states, self.matrices.split(whole[name]), strict=True):
                    state[key] = value
            else:
                states[part][key] = whole[name].reshape(-1, *shape[1:])
        factors = {name: whole[name].reshape(-1, *shape[1:]) for name, shape in self.lent_factors.items()}
        for state, weight in zip(states, weights, strict=True):  # fused matrices share their factors
            state |= {key: repeated(value, len(weight)) for key, value in (factors or self.neutral).items()}
        return states

    def distribution_of(self, name: str) -> Distribution:
        entry = self.entries.get(name) or self.factors.get(name)
        return self.key.distribution.by_rows(entry.rows[0]) if entry and entry.rows else self.key.distribution

    def link_state(self, state: MutableMapping[Tensor, Any], grads: Sequence[Tensor | None]) -> None:
        self.stored = [state.setdefault(info.parameter, {}) for info in self.infos]
        wanted = self.entries | self.factors | ({ROUNDING: Entry(ROUNDING)} if self.is_narrow else {})
        for info, stored in zip(self.infos, self.stored, strict=True):
            parameter = info.parameter
            if not wanted.keys() <= stored.keys():
                weight, meter = full_tensor(parameter).detach(), self.meters[info]
                initial = {name: value[0].clone() for name, value in self.pack(self.initial_states(weight), 1).items()}
                initial |= meter.to_stored(meter.initial()) if meter else {}
                initial[ROUNDING] = torch.zeros_like(upcast(weight))
                stored |= {name: initial[name] for name in wanted if name not in stored}
            for name, entry in wanted.items():
                value, shape = stored[name], entry.rows or parameter.shape
                if value.shape != shape:
                    found = list(value.shape)
                    raise RecipeError(f"the saved {name} of {info.name} has the shape {found}, not {list(shape)}")
                if value.device != parameter.device:
                    stored[name] = value = value.to(parameter.device)
                if is_dtensor(value) != is_dtensor(parameter):
                    stored[name] = distribute_like(value, parameter, axis=0 if entry.rows else None)

    # ---- The step ----

    def make_seeds(self) -> list[Tensor]:
        """For each part, a row for each matrix: the run's seed, a checksum of the matrix's name, and 0."""
        seeds = []
        for at, part in enumerate(self.matrices.split(torch.empty(1, *self.key.shape, dtype=torch.bool))):
            names = [f"{info.name} {at} {index}" for info in self.infos for index in range(len(part))]
            seeds.append(torch.tensor([[0, zlib.crc32(name.encode()), 0] for name in names], device=self.key.device))
        return seeds

    def locals_of(self, name: str) -> list[Tensor]:
        return [to_local(stored[name]) for stored in self.stored]

    def lend(self) -> State:
        """This rank's part of the weights, with nothing rounded off, and of their state."""
        weight = torch.stack(self.weights())
        weight = stacked(self.locals_of(ROUNDING)) + weight if self.is_narrow else weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        state = {name: stacked(self.locals_of(name)) for name in (*self.entries, *self.lent_factors)}
        return {WEIGHT: weight} | {name: x.to(dtype) if x.is_floating_point() else x for name, x in state.items()}

    def start(self, grads: list[Tensor], live: Tensor | None) -> State:
        return {GRAD: stacked(grads), **self.lend()}

    def work(self, whole: State, live: Tensor | None, t: int) -> State:
        group, grads, weights = self.key.group, self.matrices.split(whole[GRAD]), self.matrices.split(whole[WEIGHT])
        states = self.unpack(whole, weights)
        for at, (grad, weight, state) in enumerate(zip(grads, weights, states, strict=True)):
            mask, fields = None if live is None else repeated(live, len(weight)), {"t": group.t}
            if self.seeds is not None:
                fields["seeds"] = self.seeds[at]
                fields["seeds"][:, 0].fill_(torch.initial_seed() & WORD)
            for stage in group.stages:
                if stage.prepare_due(t):
                    change_state(state, partial(stage.prepare, where_live(mask, upcast(grad), 0.0)), mask)
            # Fresh tensors, since a compiled function may not change one of several views of the same memory.
            weights[at] = weight = weight.clone(memory_format=torch.contiguous_format)
            state |= {key: state[key].clone() for key in state if len(weights) > 1}
            backend = self.backend_for(*weight.shape[1:])
            self.run_stages(group.stages, group.lr, backend, grad, weight, state, mask, **fields)
            for stage in group.stages:
                if stage.refresh_due(t):
                    change_state(state, partial(stage.refresh, t), mask)
        return {WEIGHT: self.matrices.join(weights, whole[WEIGHT].shape), **self.pack(states, len(self.infos))}

    def set_weights(self, exact: Tensor, errors: list[Tensor]) -> None:
        """Narrow weights are rounded, and what that takes off is kept in `errors`."""
        weights, rows = self.weights(), list(exact)
        torch._foreach_copy_(weights, rows)
        if errors:
            torch._foreach_copy_(errors, rows)
            torch._foreach_sub_(errors, weights)

    def finish(self, results: State, live: Tensor | None) -> None:
        self.set_weights(results[WEIGHT], self.locals_of(ROUNDING) if self.is_narrow else [])
        for name in self.entries:
            torch._foreach_copy_(self.locals_of(name), list(results[name]))

    def evaluated(self, whole: State, raw: bool) -> State:
        """In place of `work`: the weights that validation should see, and the state as it was."""
        stages, weights = self.key.group.stages, self.matrices.split(whole[WEIGHT])
        for at, state in enumerate(self.unpack(whole, weights)):
            weights[at] = evaluated_weight(stages, weights[at], state, raw)
        return {**whole, WEIGHT: self.matrices.join(weights, whole[WEIGHT].shape)}


def repeated(x: Tensor, count: int) -> Tensor:
    """Each item in turn, as often as makes `count`."""
    return x if len(x) == count else x.repeat_interleave(count // len(x), dim=0)
