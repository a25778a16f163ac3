"""How the classes read a model: routes and shapes."""

import re

import pytest
import torch
from helpers import toy_model, update_of
from torch import nn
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
