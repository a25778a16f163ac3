"""The parts of a dry run that need no CUDA build of torch: the choice of steps, the simulation and the verdict."""

import pytest
import torch

from benchmarks.contenders import made_up_config
from benchmarks.dry_run import telling_ranks
from benchmarks.null_gpu.findings import judge_tour, report_text
from benchmarks.null_gpu.timeline import Wait, read_trace
from optimizers import build_optimizer
from optimizers.checks import Kind
from optimizers.engine import extensions
from optimizers.engine.collectives import assign_shards
from train_gpt import build_model

TEN_MS = "triton k 3e10"  # at 3 TB/s
TEN_MS_TRANSFER = "transfer host 2.5e8"
MARK = "0 0 mark step 1 0"


def simulated(tmp_path, *lines):
    """Each line is `THREAD STREAM KIND NAME NUMBERS…`."""
    (tmp_path / "trace").write_text("\n".join([*lines, ""]))
    return read_trace(tmp_path / "trace", ranks=8)


@pytest.mark.parametrize(
    ("lines", "milliseconds"),
    [
        (["0 0 product bf16 1 10000 10000 30000"], 10),
        (["0 0 product fp32 1 5000 5000 10000"], 10),
        ([f"0 0 {TEN_MS}"] * 2, 20),
        (["0 0 kernel launch"] * 1250, 10),  # bound by the host
        ([f"0 a {TEN_MS_TRANSFER}", f"0 0 {TEN_MS}"], 10),  # hidden
        ([f"0 a {TEN_MS}", f"0 0 {TEN_MS}"], 20),  # they share the GPU
        ([f"0 a {TEN_MS_TRANSFER}", "0 a record event 1", "0 0 after event 1", f"0 0 {TEN_MS}"], 20),
        ([f"0 a {TEN_MS_TRANSFER}", "0 a wait stream", f"0 0 {TEN_MS}"], 20),
        (
            [
                "0 0 post job 1",
                "1 0 join job 1",
                f"1 a {TEN_MS}",
                "1 a wait stream",
                "1 0 post job 1",
                "0 0 join job 1",
            ],
            10,
        ),
    ],
)
def test_times_that_can_be_worked_out_by_hand(tmp_path, lines, milliseconds):
    [interval] = simulated(tmp_path, *lines, MARK)
    assert 1000 * interval.seconds == pytest.approx(milliseconds, abs=0.05)


def test_waiting_for_an_earlier_steps_event_is_no_stall(tmp_path):
    late_read = ["0 0 record event 1", MARK, "0 0 place late", "0 0 wait event 1"]
    stall = ["0 0 record event 2", "0 0 place at%20once", "0 0 wait event 2"]
    assert simulated(tmp_path, *late_read, *stall, MARK)[1].waits == {Wait("at once", True): 1}


@pytest.mark.parametrize(
    ("lines", "may_wait", "fault"),
    [
        ([MARK], False, None),
        (["0 0 place item", "0 0 wait stream", MARK], False, "wait for the GPU, in item"),
        (["0 0 place eigh", "0 0 wait stream", MARK], True, None),
        (["1 0 place eigh", "1 a wait stream", MARK], False, None),
        (["0 0 mark step 2 0"], False, "1 graphs are compiled after the warm-up"),
        (["0 0 mark step 1 9e10"], False, "90 GB does not fit"),
    ],
)
def test_the_verdict(tmp_path, lines, may_wait, fault):
    trace = simulated(tmp_path, "0 0 mark warm-up 1 0", *lines)
    report = judge_tour([Kind([0, 1], ("Idea.prepare",) * may_wait)], [trace])
    assert len(report["faults"]) == bool(fault)
    assert (fault or "OK") in report_text(report, kernels=True).splitlines()[-1]


def test_the_mean_step_weighs_each_kind_by_its_count_and_takes_the_slowest_rank(tmp_path):
    def rank(*kernels):
        return simulated(
            tmp_path, "0 0 mark warm-up 1 0", *(x for n in kernels for x in [*[f"0 0 {TEN_MS}"] * n, MARK])
        )

    report = judge_tour([Kind([0, 1, 2], ()), Kind([3], ())], [rank(1, 6), rank(2, 1)])
    assert report["estimated"]["step_ms"] == pytest.approx((3 * 20 + 60) / 4, abs=0.1)


def test_the_ranks_that_are_run_include_the_owner_of_the_head():
    config = made_up_config("frontier", "track3", "cuda", compiled=True)
    with torch.device("meta"):
        parameters = dict(build_model("frontier").named_parameters())
    [head] = [first for first, *_ in assign_shards(parameters, config.recipe, 8) if first.name == "proj.weight"]
    assert head.owner in (ranks := telling_ranks(config, 8)) and len(ranks) <= 3


@pytest.mark.parametrize(("recipe", "wanted"), [("toner", [0, 4]), ("muon", [0])])
def test_a_rank_with_two_of_the_widest_inputs_is_run_if_they_are_measured(recipe, wanted):
    assert telling_ranks(made_up_config(recipe, "track3", "cuda", compiled=True), 8) == wanted


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("recipe", ["toner", "soap-toner"])
def test_the_ranks_that_are_run_have_each_number_of_inputs_in_the_engines_layout(recipe, ranks, monkeypatch):
    config = made_up_config(recipe, "toy", "cpu", compiled=False, num_layers=10)
    engine = build_optimizer(recipe, build_model(recipe, *config.model_sizes), compiled=True)
    monkeypatch.setattr(extensions, "world_size", lambda: ranks)
    [probe], owners = engine.probes.values(), {}
    for shards in (shards for shards in engine.assign_shards() if shards[0].name in probe.sources):
        first, inputs = shards[0], len({probe.sources[shard.name] for shard in shards})
        owners.setdefault((config.recipe.group_of(first.name), first.parameter.shape, inputs), set()).add(first.owner)
    chosen = telling_ranks(config, ranks)
    assert len(owners) > 3 and all(some.intersection(chosen) for some in owners.values())
