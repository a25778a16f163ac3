"""The state of a `TorchOptimizer` for one parameter, as named tensors.

`Optimizer.state_dict` would not do: it leaves out attributes, and loading it casts tensors and mangles strings.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.stage import RecipeError, State
from optimizers.stages.wrapper import Instance, TorchOptimizer

# The key of the bytes that hold all but the parameter's own tensors. Each of those has the key "torch_optimizer.NAME".
REST = "torch_optimizer"
ATOMS = (NoneType, bool, int, float, complex, str, torch.dtype, torch.device, torch.Size)


def is_instance_key(key: str) -> bool:
    return key.partition(".")[0] == REST


def is_plain(value: Any) -> bool:
    """Whether it loads with `weights_only=True`, and does not hold the parameter."""
    if type(value) in (dict, OrderedDict):
        return all(not isinstance(key, Tensor) and is_plain(key) and is_plain(part) for key, part in value.items())
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in (*ATOMS, Tensor)


def is_fixed(value: Any) -> bool:
    """Whether it cannot hold state that changes in place."""
    if type(value) is list:
        return bool(value) and all(isinstance(part, nn.Parameter) for part in value)
    if type(value) is tuple:
        return all(map(is_fixed, value))
    return isinstance(value, (*ATOMS, Enum, nn.Parameter)) or (callable(value) and not isinstance(value, nn.Module))


def changed(now: Mapping[str, Any], built: Mapping[str, Any], stage: TorchOptimizer) -> dict[str, Any]:
    """What steps may have changed. The rest is left to the constructor, so that the recipe decides the settings."""
    settings = set(map(id, stage.all_settings().values()))
    fixed = {key for key, value in built.items() if id(value) in settings or is_fixed(value)}
    return {key: value for key, value in now.items() if key not in fixed or value is not built[key]}


def purpose(stage: TorchOptimizer, weight: Tensor) -> str:
    """A script may have added an underscore to the name of the class."""
    return f"{stage.optimizer.__name__.rstrip('_')} on the shape {list(weight.shape)}"


def check_plain(kind: type, place: str, value: Any) -> None:
    if is_plain(value):
        return
    for key, part in value.items() if type(value) is dict else ():
        check_plain(kind, f"{place}[{'p' if isinstance(key, Tensor) else repr(key)}]", part)
    raise RecipeError(
        f"the state of {kind.__name__} cannot be saved: it has a {type(value).__name__} in {place}. Keep it in "
        "`self.state[p]`, as tensors, Python's numbers and strings, and lists, tuples and dicts of those."
    )


def save_instance(instance: Instance) -> State:
    optimizer, parameter, stage = instance.optimizer, instance.parameter, instance.stage
    group = {key: value for key, value in optimizer.param_groups[0].items() if key != "lr"}
    usual = vars(torch.optim.Optimizer([parameter], {}))
    attributes = {key: value for key, value in vars(optimizer).items() if key not in usual}
    rest: dict[str, Any] = {
        "state[p]": (own := optimizer.state.get(parameter)),
        "state": {key: value for key, value in optimizer.state.items() if key is not parameter},
        "param_groups[0]": changed(group, instance.as_built[0], stage),
        "__dict__": changed(attributes, instance.as_built[1], stage),
    }
    for place, value in rest.items():
        check_plain(stage.optimizer, f"self.{place}", value)
    named = {
        key: value.detach().to("cpu", copy=True)
        for key, value in (own.items() if isinstance(own, dict) else ())
        if isinstance(value, Tensor) and value.ndim and value.device == parameter.device
    }
    if named:
        rest["state[p]"] = rest["state[p]"] | dict.fromkeys(named)
    torch.save({"purpose": purpose(stage, parameter), "named": list(named), **rest}, file := io.BytesIO())
    as_bytes = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return {REST: as_bytes} | {f"{REST}.{key}": value for key, value in named.items()}


def read_rest(saved: State, device: torch.device) -> dict[str, Any]:
    """A tensor that was on the host stays there, as torch's counts of steps do."""

    def place(storage: Any, location: str) -> Any:
        return storage if "cpu" in (location, device.type) else storage.to(device=device)

    return torch.load(io.BytesIO(saved[REST].cpu().numpy().tobytes()), map_location=place, weights_only=True)


def check_instance_state(name: str, saved: State, stage: TorchOptimizer, weight: Tensor) -> None:
    wanted = purpose(stage, weight)
    try:
        rest = read_rest(saved, torch.device("cpu"))
    except (KeyError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise RecipeError(f"the saved state of {name} has no state of {wanted}") from None
    if rest["purpose"] != wanted:
        raise RecipeError(f"the saved state of {name} is of {rest['purpose']}, not of {wanted}")
    for key in (key for key in rest["named"] if f"{REST}.{key}" not in saved):
        raise RecipeError(f"the saved state of {name} lacks {REST}.{key}")


def load_instance(instance: Instance, saved: State) -> None:
    """Into an instance that has taken no step."""
    optimizer, device = instance.optimizer, instance.parameter.device
    rest = read_rest(saved, device)
    for key in rest["named"]:
        rest["state[p]"][key] = saved[f"{REST}.{key}"].to(device, copy=True)
    if rest["state[p]"] is not None:
        optimizer.state[instance.parameter] = rest["state[p]"]
    optimizer.state.update(rest["state"])
    optimizer.param_groups[0].update(rest["param_groups[0]"])
    vars(optimizer).update(rest["__dict__"])
