"""The base of the classes whose stages keep any state, or measure the inputs of the layers."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from optimizers.stage import RecipeError, Stage
from optimizers.torch_optim.chains import ChainStack
from optimizers.torch_optim.covariances import Covariances, measuring_stage
from optimizers.torch_optim.distributed import GradCheck
from optimizers.torch_optim.optimizer import MatrixOptimizer, StepPlan
from optimizers.torch_optim.places import Places
from optimizers.torch_optim.shapes import Matrices
from optimizers.torch_optim.stacks import ParamInfo, ParamStack, StackKey


class ChainOptimizer(MatrixOptimizer):
    """Runs the whole chain of a matrix's stages on its owner. A stage that measures gets hooks on the model."""

    def start_afresh(self) -> None:
        super().start_afresh()
        self.covariances = Covariances()

    def make_stack(self, key: StackKey, infos: list[ParamInfo]) -> ParamStack:
        if key.matrices is None:
            return super().make_stack(key, infos)
        return ChainStack(key, infos, self.backend, self.compiled, self.covariances)

    def fitted(self, stage: Stage, group: Mapping[str, Any], parameter: Tensor, columns: int, places: Places) -> Any:
        """The measuring stage of one parameter, or None if its inputs are not to be measured."""
        return stage

    def install(self) -> None:
        places, names = self.places(), self.names()
        wanted: dict[Tensor, tuple[Stage, Matrices]] = {}
        for group in self.param_groups:
            if (stage := measuring_stage(self.stages_of(group).stages)) is None:
                continue
            if self.model is None:
                raise RecipeError(
                    f"{type(self).__name__} measures the layers' inputs: pass the module, or parameters and model="
                )
            for parameter, matrices in self.read_group(group, places, names).items():
                if matrices and (own := self.fitted(stage, group, parameter, matrices.columns, places)):
                    if matrices.columns % (blocks := own.measurement().blocks):
                        inputs = f"{matrices.columns} inputs of {names[parameter]}"
                        raise RecipeError(f"the {inputs} do not divide into {blocks} blocks")
                    wanted[parameter] = own, matrices
        if self.model is not None:
            self.covariances.install(self.model, places, wanted, self.steps_taken)

    def add_alike(self, group: dict[str, Any]) -> None:
        super().add_alike(group)
        self.install()

    def make_plan(self, signature: list[object]) -> StepPlan | None:
        self.install()
        return super().make_plan(signature)

    def covariance_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        meter = self.covariances.meters.get(parameter)
        return None if meter is None else meter.tap.shape

    def repr_suffix(self, parameter: Tensor, group: Mapping[str, Any]) -> str:
        if measuring_stage(self.stages_of(group).stages) is None:
            return ""
        meter = self.covariances.meters.get(parameter)
        if meter is None or parameter in self.covariances.unseen:
            return ", as plain Muon"
        return f", covariance in {meter.measurement.blocks} blocks" * (meter.measurement.blocks > 1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.covariances.arm(self.steps_taken)

    def take_step(self, plan: StepPlan) -> None:
        super().take_step(plan)
        if self.covariances.is_due(self.steps_taken - 1):
            self.read_grad_check()  # if this step did not count, its refresh is due again
        self.covariances.arm(self.steps_taken)

    def before_update(self, plan: StepPlan, check: GradCheck) -> None:
        if self.covariances.is_due(self.steps_taken - 1):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self.covariances.refresh(plan.infos, self.state, check, plan.process_groups)
            for message in (str(warning.message).removeprefix("Newton-Muon: ") for warning in caught):
                self.warn_once(message.partition(" of ")[0], message)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.install()
        self.covariances.arm(self.steps_taken)

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_copy = not vars(self)
        super().__setstate__(state)
        if is_copy:
            self.param_groups[:] = map(self.migrated, self.param_groups)
            self.install()
