"""The engine on several cores."""

import threading

import torch
from helpers import weights_of
from sample_stages import trained
from torch.testing import assert_close

from optimizers.engine import cpu as engine_on_cpu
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
