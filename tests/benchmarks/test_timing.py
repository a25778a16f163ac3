"""The paths that the timings take. No time is checked."""

import pytest
import torch

from benchmarks.contenders import Ours, baseline_for, made_up_config
from benchmarks.timing import newton_over_muon, settled

CPU = torch.device("cpu")


@pytest.mark.long
def test_a_model_with_hooks_does_not_take_the_graphs_of_one_without(graphs):
    found = newton_over_muon(made_up_config("newton", "toy", "cpu", compiled=True, num_layers=1), CPU, rounds=1)
    assert found["extra"] and graphs  # Newton-Muon raises if its refresh has seen no inputs


def test_both_contenders_can_skip_to_the_last_phase_of_frontier():
    config = made_up_config("frontier", "toy", "cpu", compiled=False, num_layers=1)
    for make in (Ours, baseline_for):
        contender, _ = settled(make, config, CPU, late=True)
        assert contender.optimizer.t > 2200 and all(p.isfinite().all() for p in contender.model.parameters())
