"""How the classes read a model: routes and shapes."""

import re

import pytest
import torch
from helpers import toy_model, update_of
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.testing import assert_close

from optimizers import ContraMuon, Muon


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
        (
            holder(heads=nn.ModuleList(nn.Linear(8, 3) for _ in range(2)), value_head=nn.Linear(8, 1), blocks=blocks()),
            {"heads.0.weight", "heads.1.weight", "value_head.weight"},
        ),
        (
            holder(body=nn.Linear(8, 8), head=weight_norm(nn.Linear(8, 3))),
            {f"head.parametrizations.weight.original{at}" for at in range(2)},
        ),
        (holder(unembed=torch.ones(8, 9), latents=torch.ones(4, 8), blocks=blocks()), {"unembed", "latents"}),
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
    "experts": (holder(experts=torch.zeros(3, 8, 5)), {"transposed": False}, lambda g: torch.stack(each(g))),
    "experts by width": (holder(expert_up=torch.zeros(3, 5, 8), dim=5), {}, lambda g: torch.stack(each(g.mT)).mT),
    "experts by their pair": (
        holder(experts_gate_up=torch.zeros(2, 12, 5), experts_down=torch.zeros(2, 5, 6)),
        {},
        lambda g: torch.stack(each(g.view(4, 6, 5))).view_as(g),
    ),
    "merged stack": (nn.Linear(4, 12), {"layout": "stack", "split": 2}, lambda g: torch.cat(each(g.chunk(2)))),
    "gated MLP": (holder(fc1=nn.Linear(4, 12), fc2=nn.Linear(6, 4)), {}, lambda g: torch.cat(each(g.chunk(2)))),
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
        (holder(experts=torch.ones(3, 4, 5)), r"experts has the shape \[3, 4, 5\], .* transposed=False"),
        (holder(qkv=nn.Linear(8, 24), num_key_value_groups=2), r"qkv\.weight .* fuse"),
        (holder(qkv_proj=nn.Linear(8, 12)), r"qkv_proj\.weight .* fuse"),
        (holder(query_key_value=nn.Linear(8, 24)), r"query_key_value\.weight .* fuse"),
        (list(nn.Linear(3, 4).parameters()), "parameter 1 of group 0 .* is no matrix"),
        (nn.Linear(3, 4, dtype=torch.complex64), "weight is complex"),
    ],
)
def test_an_ambiguous_shape_is_refused_by_name(given, message):
    with pytest.raises(ValueError, match=message):
        Muon(given)


@pytest.mark.parametrize("change", [weight_norm, spectral_norm, lambda layer: prune.identity(layer, "weight")])
def test_a_parametrised_layer_keeps_its_layout(change):
    layers = {"a": nn.ConvTranspose2d(32, 4, 2), "b": nn.Conv2d(8, 8, 3, groups=8), "c": nn.Conv1d(4, 8, 3)}
    model = holder(**{name: change(layer) for name, layer in (layers | {"qkv": nn.Linear(8, 24)}).items()})
    model.head = nn.Linear(2, 3)
    assert re.findall(r": Muon, (.*)", repr(Muon(model))) == ["4×128, transposed", "8 of 1×9", "8×12", "3 of 8×8"]


def test_parameters_that_come_with_a_model_are_routed_unless_their_group_says_where_they_go():
    model = toy_model(num_layers=1)
    for given in (model.parameters(), model.named_parameters()):
        assert routed_to_adamw(Muon(given, model=model)) == {"embed.weight", "proj.weight"}
    assert routed_to_adamw(Muon([{"params": [model.proj.weight], "adamw": False}], model=model)) == set()
