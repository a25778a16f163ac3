"""The covariance of each matrix's inputs, for stages such as `Newton`, and the factors that they make of it.

They are kept in `optimizer.state` as `[inputs, block width]`, sharded by rows under FSDP2. If the matrices of a
parameter read different inputs, as experts do, their rows follow each other.
"""

import warnings
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from optimizers.engine.optimizer import upcast
from optimizers.stage import RecipeError, Stage, State
from optimizers.stages.covariance import InputCovariance, input_reader, no_inputs_seen
from optimizers.torch_optim.distributed import GradCheck, all_reduce, distribute_like, full_tensor
from optimizers.torch_optim.hooks import Watch, watcher_of
from optimizers.torch_optim.places import CONVOLUTIONS, Place, Places, is_linear
from optimizers.torch_optim.shapes import Matrices
from optimizers.torch_optim.stacks import ParamInfo
from optimizers.torch_optim.taps import LastSums, Tap

Slot: TypeAlias = tuple[Tensor, Tensor]  # a tap's two dummies for one input


def measuring_stage(stages: Sequence[Stage]) -> Any:
    """The one stage that takes the covariance of the inputs, or None."""
    found = [stage for stage in stages if stage.measurement() is not None]
    for stage in found:
        if len(found) > 1 or not isinstance(stage.measurement(), InputCovariance) or not stage.shared_state:
            raise RecipeError(
                f"{type(stage).__name__} cannot measure here. One stage of a list may take the covariance of the "
                "inputs, and it must name its `shared_state`."
            )
    return found[0] if found else None


def initial_factors(stage: Stage, count: int, like: Tensor, columns: int) -> State:
    state = stage.init_state(upcast(torch.zeros(count, 1, columns, dtype=like.dtype, device=like.device)))
    return {key: state[key].clone() for key in stage.shared_state}  # or loading one in place could change another


def neutral_factors(stage: Any, like: Tensor, columns: int) -> State:
    """For a matrix whose inputs cannot be seen. With blocks of width 1 they cost no memory."""
    return initial_factors(replace(stage, blocks=columns) if hasattr(stage, "blocks") else stage, 1, like, columns)


def slots_and_groups(place: Place, matrices: Matrices) -> tuple[int, int]:
    """The inputs that come one at a time, and those that come together."""
    if place.attribute == "in_proj_weight" and matrices.sizes == (matrices.columns,) * 3:
        return 3, 1
    return (1, place.layer.groups) if isinstance(place.layer, CONVOLUTIONS) else (matrices.count, 1)


def fits(place: Place, matrices: Matrices) -> bool:
    """Whether these are the matrices that the layer multiplies by. A route may have given another layout."""
    layer = place.layer
    if isinstance(layer, CONVOLUTIONS):
        return (matrices.count, matrices.inputs) == (layer.groups, layer.in_channels // layer.groups)
    return matrices.kernel == 1 and (matrices.count == 1 or not place.is_layer_weight)


@dataclass(frozen=True)
class Meter:
    """One parameter's measuring stage and its tap."""

    stage: Stage
    measurement: InputCovariance
    tap: Tap
    lender: Tap | None  # of the layer that a compiled model calls for this one too, by `same_input`

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of the parameter's factors, as the stage sees them."""
        return {key: value.shape for key, value in self.initial().items()}

    def initial(self) -> State:
        slots, groups, *_ = self.tap.shape
        return initial_factors(self.stage, slots * groups, self.tap.parameter, self.tap.matrices.columns)

    def to_stored(self, state: State) -> State:
        return {
            key: distribute_like(value.reshape(-1, value.size(-1)), self.tap.parameter, axis=0)
            for key, value in state.items()
        }


class Seen(NamedTuple):
    """What the ranks together have seen of one input, and the slot that holds this rank's Σ zzᵀ for it."""

    tokens: float
    slot: Slot


def grad_of(dummy: Tensor) -> Tensor:
    return dummy.detach() if dummy.grad is None else dummy.grad  # a dummy is all zeros


def seen_in_slots(taps: Sequence[Tap], process_groups: Sequence[Any]) -> dict[Tap, list[Seen]]:
    """Slots that saw the same inputs all take the one that counted most of them.

    A query at a causal layer's first position has no gradient, for example, but that token is no padding.
    """
    slots = [slot for tap in taps for slot in tap.slots]
    device = taps[0].parameter.device
    own = torch.cat([grad_of(tally).to(device, torch.float64) for _, tally in slots])  # so that the sum is exact
    tallies = all_reduce(own, process_groups).cpu().split([len(tally) for _, tally in slots])
    keys: list[object] = []
    best: dict[object, Seen] = {}
    for at, (slot, tally) in enumerate(zip(slots, tallies, strict=True)):
        keys.append((slot[0].shape, tally[1:].numpy().tobytes()) if tally[1:].any() else at)
        if keys[-1] not in best or tally[0] > best[keys[-1]].tokens:
            best[keys[-1]] = Seen(float(tally[0]), slot)
    in_order = (best[key] for key in keys)
    return {tap: [next(in_order) for _ in tap.slots] for tap in taps}


class Covariances:
    """The meters of one optimizer. Its hooks are removed when it is freed."""

    def __init__(self) -> None:
        self.meters: dict[Tensor, Meter] = {}
        self.unseen: set[Tensor] = set()  # had a gradient at their last refresh, but no inputs
        self.watches: dict[tuple[object, nn.Module], Watch] = {}
        self.taps: dict[tuple[nn.Module, str], Tap] = {}  # by layer, since a wrapper may replace the parameter
        self.cache = LastSums()

    def watch(self, kind: Any, layer: nn.Module) -> Watch:
        if (kind, layer) not in self.watches:
            self.watches[kind, layer] = kind(layer)
            for handle in self.watches[kind, layer].install():
                weakref.finalize(self, handle.remove)
        return self.watches[kind, layer]

    def install(
        self, model: nn.Module, places: Places, wanted: Mapping[Tensor, tuple[Stage, Matrices]], t: int
    ) -> None:
        """Hook the layers that lack hooks. Sums that are under way are kept."""
        modules, self.meters = dict(model.named_modules()), {}
        paths, watched = {layer: path for path, layer in modules.items()}, len(self.watches)
        for watch in self.watches.values():
            watch.taps = {}
        for parameter, (stage, matrices) in wanted.items():
            tied = [place for place in places.get(parameter, ()) if fits(place, matrices)]
            if not (watchers := [watcher for place in tied if (watcher := watcher_of(place))]):
                continue
            measurement: Any = stage.measurement()
            tap = self.taps.setdefault(watchers[0][1:], Tap(self.cache))
            tap.fit(parameter, matrices, *slots_and_groups(tied[0], matrices), measurement.blocks, measurement.stride)
            if tap.shape not in tap.made_for:
                tap.arm(parameter.requires_grad and measurement.due(t))
            for kind, layer, name in watchers:
                self.watch(kind, layer).taps[name] = tap
            lender = self.taps.get((input_reader(modules, paths[tied[0].layer]), "weight"))
            self.meters[parameter] = Meter(stage, measurement, tap, lender)
        if self.meters:  # the last layer tells whether the model has run at all
            for layer in [layer for layer in modules.values() if is_linear(layer)][-1:]:
                self.watch(Watch, layer)
        if len(self.watches) > watched and torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            torch.compiler.reset()  # what is compiled already would ignore the new hooks

    def arm(self, t: int) -> None:
        """Drop the sums so far, and switch on the taps whose refresh is due at step t."""
        self.cache.last = None
        for parameter, meter in self.meters.items():
            meter.tap.arm(parameter.requires_grad and meter.measurement.due(t))

    def is_due(self, t: int) -> bool:
        return any(meter.measurement.due(t) for meter in self.meters.values())

    def refresh(
        self,
        infos: Sequence[ParamInfo],
        state: MutableMapping[Tensor, Any],
        check: GradCheck,
        process_groups: Sequence[Any],
    ) -> None:
        """Matrices that saw the same inputs, now and before, share one covariance and one factorisation."""
        meters = {info: meter for info in infos if (meter := self.meters.get(info.parameter)) and meter.tap.armed}
        if not meters:
            return
        seen = seen_in_slots([meter.tap for meter in meters.values()], process_groups)
        live, norms, unseen = check.live.tolist(), check.max_norms.tolist(), []
        done: dict[object, list[tuple[State, State]]] = {}  # each result, after the state that it came from
        for info, meter in meters.items():
            inputs = seen[meter.tap]
            if not inputs[0].tokens and meter.lender in seen and meter.lender.shape == meter.tap.shape:
                inputs = seen[meter.lender]
            if not (live[info.index] and any(one.tokens for one in inputs)):
                # torch.distributed.checkpoint takes a step of zeros, with no forward pass.
                unseen += [info] if live[info.index] and norms[info.index] else []
                continue
            stored = state[info.parameter]
            before = {key: full_tensor(stored[key]) for key in meter.stage.shared_state}
            alike = done.setdefault((repr(meter.stage), *(id(one.slot) for one in inputs)), [])
            same = (result for old, result in alike if all(torch.equal(old[key], before[key]) for key in old))
            if (result := next(same, None)) is None:
                result = meter.to_stored(absorbed(meter, before, inputs, process_groups))
                alike.append((before, result))
            stored.update(result)
        self.report(unseen, has_seen_any=bool(done))

    def report(self, unseen: list[ParamInfo], has_seen_any: bool) -> None:
        has_run = any(watch.has_run for watch in self.watches.values())
        for watch in self.watches.values():
            watch.has_run = False
        self.unseen = {info.parameter for info in unseen}
        if unseen and not (has_seen_any or has_run):
            raise no_inputs_seen(unseen[0].name)
        if unseen:
            names = unseen[0].name + f" and {len(unseen) - 1} more" * (len(unseen) > 1)
            warnings.warn(f"no inputs of {names} can be seen, so they are not preconditioned", stacklevel=1)


def absorbed(meter: Meter, before: State, inputs: list[Seen], process_groups: Sequence[Any]) -> State:
    """The state after this step's covariance. An expert that got no token keeps its own."""
    like, groups = next(iter(before.values())), meter.tap.shape[1]
    # Each input has its own collective, since one for all would copy every layer's sums at once.
    sums = [(grad_of(slot[0]).to(like, copy=True).contiguous(), tokens) for tokens, slot in inputs if tokens]
    measured = torch.cat([all_reduce(products, process_groups).div_(tokens) for products, tokens in sums])
    rows = [at * groups + group for at, one in enumerate(inputs) if one.tokens for group in range(groups)]
    index = torch.tensor(rows, device=like.device)
    state = {key: before[key].reshape(shape) for key, shape in meter.shapes.items()}
    changed = {key: value[index] for key, value in state.items()}
    meter.stage.absorb(measured, changed)
    return {key: value.index_copy(0, index, changed[key]) for key, value in state.items()}
