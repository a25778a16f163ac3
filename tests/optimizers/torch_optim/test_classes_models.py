"""How the torch-style classes read a model: routes, shapes and Newton-Muon's inputs."""

import re

import pytest
import torch
from helpers import distance, toy_batch, toy_model, update_of, weights_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from optimizers import ContraMuon, Muon, NewtonMuon


def routed_to_adamw(optimizer):
    return {name for name in re.findall(r"(\S+): AdamW", repr(optimizer)) if not name.endswith(("bias", "gains"))}


def holder(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(member) if isinstance(member, torch.Tensor) else member)
    return module


def test_embeddings_the_output_layer_and_vectors_go_to_adamw():
    def blocks():
        return nn.ModuleList(holder(fc=nn.Linear(8, 8), proj=nn.Linear(8, 8)) for _ in range(2))

    vision = {"pos_embed": torch.ones(1, 5, 8), "scale": torch.ones(8, 1, 1), "norm": nn.LayerNorm([8, 8])}
    cases = [
        (torch.compile(toy_model()), {"embed.weight", "proj.weight"}),
        (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)), {"2.weight"}),
        (nn.Linear(4, 8), set()),
        (holder(stem=nn.Linear(3, 8), blocks=blocks()), set()),
        (holder(words=nn.Embedding(9, 8), last=nn.Linear(8, 9), blocks=blocks()), {"words.weight", "last.weight"}),
        (holder(**vision, head=nn.Linear(8, 3), blocks=blocks()), {"pos_embed", "scale", "norm.weight", "head.weight"}),
    ]
    for model, wanted in cases:
        assert routed_to_adamw(Muon(model)) == wanted
    routes = {"proj.weight": "muon", "blocks.0.mlp.*": "adamw", "embed.weight": {"lr": 0.3}}
    optimizer = Muon(toy_model(), routes=routes)
    assert routed_to_adamw(optimizer) == {"embed.weight", "blocks.0.mlp.fc.weight", "blocks.0.mlp.proj.weight"}
    assert [group["lr"] for group in optimizer.param_groups] == [1e-3, 1e-3, 0.3]


def each(parts):
    return [update_of(ContraMuon, part.contiguous()) for part in parts]


def conv(grad):
    return each([grad.flatten(1)])[0].view(grad.shape)


def by_head(grad):
    return torch.stack([u.view(2, 4, 8) for u in each(grad.view(2, 3, 4, 8).transpose(0, 1).flatten(1, 2))], 1).view(
        24, 8
    )


SHAPES = {
    "conv1d": (nn.Conv1d(3, 8, 2), {}, conv),
    "conv2d": (nn.Conv2d(3, 8, 3), {}, conv),
    "grouped": (nn.Conv2d(4, 8, 3, groups=2), {}, lambda g: torch.cat([conv(part) for part in g.chunk(2)])),
    "transposed": (nn.ConvTranspose2d(3, 16, 2), {}, lambda g: conv(g.transpose(0, 1)).transpose(0, 1)),
    "experts": (holder(experts=torch.zeros(3, 8, 5)), {}, lambda g: torch.stack(each(g))),
    "stack": (
        holder(w=torch.zeros(3, 8, 5)),
        {"layout": "stack", "transposed": True},
        lambda g: torch.stack(each(g.mT)).mT,
    ),
    "qkv": (holder(qkv=nn.Linear(8, 24)), {}, lambda g: torch.cat(each(g.chunk(3)))),
    "attention": (nn.MultiheadAttention(8, 2), {}, lambda g: torch.cat(each(g.chunk(3)))),
    "grouped queries": (
        holder(qkv=nn.Linear(8, 12)),
        {"split": (8, 2, 2)},
        lambda g: torch.cat(each(g.split([8, 2, 2]))),
    ),
    "head by head": (holder(query_key_value=nn.Linear(8, 24)), {"split": (4, 4, 4)}, by_head),
    "row": (nn.Linear(8, 1), {}, lambda g: g / g.norm()),
    "column": (nn.Linear(1, 9), {}, lambda g: 3 * g / g.norm()),
}


@pytest.mark.parametrize(("model", "route", "wanted"), SHAPES.values(), ids=SHAPES)
def test_a_parameter_is_stepped_as_the_matrices_that_it_holds(model, route, wanted):
    name, weight = next(model.named_parameters())
    optimizer = ContraMuon(model, lr=1, routes={name: route})
    weight.data.zero_()
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    optimizer.step()
    assert_close(-weight, wanted(weight.grad), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (holder(mixer=torch.ones(3, 4, 5)), r"mixer has the shape \[3, 4, 5\], which could be"),
        (list(nn.Conv1d(3, 4, 5, bias=False).named_parameters()), r"weight has the shape \[4, 3, 5\], which could be"),
        (holder(qkv_proj=nn.Linear(8, 12)), r"qkv_proj\.weight .* fuse"),
        (holder(query_key_value=nn.Linear(8, 24)), r"query_key_value\.weight .* fuse"),
        (list(nn.Linear(3, 4).parameters()), "parameter 1 of group 0 .* is no matrix"),
        (nn.Linear(3, 4, dtype=torch.complex64), "weight is complex"),
    ],
)
def test_an_ambiguous_shape_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=message):
        Muon(given)


class Layers(nn.Module):
    """`a` and `b` read one input, `c` another of the same shape, and `down` a wide one."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.up = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 24)
        self.down, self.head, self.reentrant = nn.Linear(24, 6), nn.Linear(6, 2), reentrant

    def mix(self, x):
        return self.a(x) * self.b(input=x) + self.c(x.tanh())

    def forward(self, x):
        plain = self.reentrant is None or not self.training or len(x) == 3  # a mean would hide counting all twice
        x = self.mix(x) if plain else checkpoint(self.mix, x.clone().requires_grad_(), use_reentrant=self.reentrant)
        return self.head(self.down(self.up(x).relu())).square().sum()


def plain_newton_muon(batches, period):
    """The paper's steps, one matrix at a time, with the output layer and the biases held still."""
    model, seen, state = Layers().double(), {}, {}
    layers = {name: getattr(model, name) for name in ("a", "b", "c", "up", "down")}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(
            lambda _, a, k, name=name: seen.update({name: [*a, *k.values()][0]}), with_kwargs=True
        )
        eye = torch.eye(6, dtype=torch.float64).repeat(layer.in_features // 6, 1, 1)
        state[name] = [0.001 * eye, eye, 0]
    for step, batch in enumerate(batches):
        model.zero_grad()
        model(batch.double()).backward()
        for name, layer in layers.items():
            k, p, b = state[name]
            if (step + 1) % period == 0:
                k = k.lerp(torch.stack([z.T @ z / len(z) for z in seen[name].detach().split(6, 1)]), 0.05)
                p = torch.stack([(block + (0.2 * block.trace() / 6 + 1e-8) * torch.eye(6)).inverse() for block in k])
            grad = layer.weight.grad @ torch.block_diag(*p)
            state[name] = [k, p, b := 0.95 * b + 0.05 * grad]
            layer.weight.data -= 0.02 * update_of(
                Muon, 0.05 * grad + 0.95 * b, ns_coefficients=(2, -1.5, 0.5), ns_steps=12
            )
    return weights_of(model)


@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled"])
def test_newton_muon_counts_the_training_tokens_once(how, graphs):
    batches = torch.randn(5, 16, 6, generator=torch.Generator().manual_seed(1))
    model = Layers({"checkpointed": False, "reentrant": True}.get(how)).double()
    optimizer = NewtonMuon(model, lr=0.02, weight_decay=0, adamw_lr=0, period=2)
    run = torch.compile(model, fullgraph=True) if how == "compiled" else model
    for batch in batches.double():
        optimizer.zero_grad()
        for part in batch.split([3, 13]):
            run(part).backward()
            with torch.no_grad():
                model(9 * part)
            model(5 * part)  # never backpropagated
        optimizer.step()
    for name, wanted in plain_newton_muon(batches, period=2).items():
        assert distance(model.get_parameter(name).detach(), wanted) < 1e-6, name
    a, b, c = (optimizer.state[layer.weight]["inverse_covariance"] for layer in (model.a, model.b, model.c))
    assert a is b and a is not c
    assert "down.weight: NewtonMuon, 6×24, covariance in 4 blocks" in repr(optimizer)


def test_an_input_that_three_layers_read_is_measured_once():
    def operations(period):
        model = toy_model(num_layers=1)
        optimizer = NewtonMuon(model, period=period)
        with FlopCounterMode(display=False) as counter:
            model(*toy_batch(0)).backward()
        del optimizer
        return counter.get_total_flops()

    assert operations(1) - operations(2) == 2 * 96 * 16 * 16 * (3 + 4)


def test_a_refresh_that_saw_no_inputs_is_an_error_and_unmeasured_layers_are_named():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    optimizer = NewtonMuon(model, period=1, routes={"linear2.weight": "muon"})
    assert re.findall(r"(\S+): .*plain Muon", repr(optimizer)) == [
        "self_attn.in_proj_weight",
        "self_attn.out_proj.weight",
    ]
    model(torch.randn(3, 2, 8)).square().sum().backward()
    optimizer.step()
    model.linear1.weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"saw no inputs of linear1\.weight"):
        optimizer.step()
