"""Newton-Muon measures exactly the training tokens, also in a compiled model."""

import gc
import importlib

import pytest
import torch
from helpers import distance, on_ranks, toy_batch, toy_model
from torch.utils.checkpoint import checkpoint

from optimizers import Group, Newton, Recipe, build_optimizer, default_init
from optimizers.engine.collectives import rank, world_size

# With no step and no memory, K is the covariance of the last refresh.
MEASURING = Recipe(
    steps=4,
    init=default_init,
    groups={
        "blocks.*.mlp.proj.weight": Group([Newton(period=2, blocks=4, beta=0)], lr=0),
        "blocks.*.weight": Group([Newton(period=2, beta=0)], lr=0),
        "*": Group([], lr=0),
    },
)


def direct_covariances(batch):
    model, found = toy_model(num_layers=1), {}
    for path, layer in model.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, args, path=path: found.update({f"{path}.weight": args[0]}))
    with torch.no_grad():
        model(*batch)
    columns = {name: inputs.double().flatten(0, 1).T for name, inputs in found.items()}
    return {name: torch.stack([z @ z.T / z.size(1) for z in whole.split(16)]) for name, whole in columns.items()}


def measure(model, optimizer, steps=4):
    """Each step is two micro-batches on each rank, with validation before and between them."""
    for step in range(steps):
        inputs, targets = (part.chunk(world_size())[rank()].contiguous() for part in toy_batch(step))
        for micro_batch in zip(inputs.chunk(2), targets.chunk(2), strict=True):
            with torch.no_grad():
                model(*(part.flip(0) * 0 for part in micro_batch))
            model(*micro_batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: state["covariance"] for name, state in optimizer.state_dict()["state"].items() if state}


def assert_direct(found, step=3):
    wanted = direct_covariances(toy_batch(step))
    assert found.keys() == wanted.keys() and len(found) == 6
    for name in wanted:
        assert distance(found[name], wanted[name]) < 1e-5, name


def measure_compiled(_):
    importlib.import_module("torch._inductor.config").cpp.vec_isa_ok = False  # vector code is slow to compile
    model = toy_model(num_layers=1)
    optimizer = build_optimizer(MEASURING, model)
    return measure(torch.compile(model, fullgraph=True, dynamic=False), optimizer)


@pytest.mark.long
def test_inductor_with_accumulation_on_two_ranks_gives_the_direct_covariance(tmp_path):
    for found in on_ranks(2, measure_compiled, tmp_path):
        assert_direct(found)


def test_between_refreshes_the_graph_is_that_of_a_model_without_hooks(graphs):
    def compile_and_run(model):
        torch.compiler.reset()
        torch.compile(model, fullgraph=True)(*toy_batch(0)).backward()
        return [str(node.target) for node in graphs[-1].graph.nodes]

    bare, model = compile_and_run(toy_model(num_layers=1)), toy_model(num_layers=1)
    optimizer = build_optimizer(MEASURING, model)
    assert compile_and_run(model) == bare
    optimizer.step()
    assert compile_and_run(model).count("autograd_function_apply") == 4 + 1  # q, k and v share one; 1 is the loss


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_activations_count_once(reentrant):
    model = toy_model(num_layers=1)
    mlp, calls = model.blocks[0].mlp, []

    def checkpoint_some_calls(x, forward=mlp.forward):  # a mean would hide counting every token twice
        calls.append(torch.is_grad_enabled())
        return checkpoint(forward, x, use_reentrant=reentrant) if calls[-1] and sum(calls) % 2 else forward(x)

    mlp.forward = checkpoint_some_calls
    assert_direct(measure(model, build_optimizer(MEASURING, model)))


def test_passes_that_give_the_step_no_gradient_do_not_count():
    model = toy_model(num_layers=1)
    optimizer = build_optimizer(MEASURING, model)
    optimizer.step()
    model(*toy_batch(7)).backward()
    optimizer.zero_grad()
    model(*toy_batch(8))
    assert_direct(measure(model, optimizer, steps=1), step=0)


def test_a_refresh_that_saw_no_tokens_is_an_error(graphs):
    model = torch.compile(toy_model(num_layers=1))
    model(*toy_batch(0)).backward()
    optimizer = build_optimizer(MEASURING, model)
    optimizer.step()
    model(*toy_batch(1)).backward()
    with pytest.raises(RuntimeError, match="before the first call of a compiled model"):
        optimizer.step()


def test_the_hooks_leave_with_the_optimizer():
    model = toy_model()
    optimizer = build_optimizer("newton", model)
    assert model.blocks[0].attn.q._forward_pre_hooks
    del optimizer
    gc.collect()
    assert not any(layer._forward_pre_hooks for layer in model.modules())
