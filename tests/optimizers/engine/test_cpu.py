"""The engine on several cores."""

import threading

import torch
from helpers import on_ranks, synthetic_step, toy_model, weights_of
from sample_stages import trained
from torch.testing import assert_close

from optimizers import build_optimizer
from optimizers.engine import cpu as engine_on_cpu
from optimizers.engine.collectives import rank, world_size
from optimizers.engine.optimizer import Stack


def test_small_stacks_on_several_threads_give_the_same_weights(monkeypatch):
    wanted = weights_of(trained("contra", 5)[0])
    threads, step = set(), Stack.step
    monkeypatch.setattr(engine_on_cpu, "CPU_STACK_ENTRIES", 100)
    monkeypatch.setattr(Stack, "step", lambda *given: threads.add(threading.current_thread()) or step(*given))
    torch.set_num_threads(2)
    try:
        found = weights_of(trained("contra", 5)[0])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert_close(found, wanted)
    assert len(threads) > 1 and threading.current_thread() not in threads


def adamw_by_stages_and_fused(_):
    found = []
    for engine_on_cpu.FUSED_FROM_ENTRIES in (2**30, 0):
        optimizer = build_optimizer("adamw", model := toy_model("adamw"), steps=12)
        for step in range(12):
            synthetic_step(model, optimizer, step, scale=1e-9 if step < 3 else 1, rank=rank(), ranks=world_size())
        fused = [engine_on_cpu.is_large_adamw(stack) for stack in optimizer.stacks]
        found.append((weights_of(model), optimizer.state_dict()["state"], fused))
    return found


def test_the_fused_adamw_is_that_of_the_stages_also_where_eps_matters(tmp_path):
    for (*wanted, none_fused), (*found, all_fused) in on_ranks(2, adamw_by_stages_and_fused, tmp_path):
        assert all(all_fused) and not any(none_fused)
        assert_close(found, wanted, rtol=1e-5, atol=1e-6)
