"""The classes under PyTorch's own machinery, and in the situations that trip other libraries."""

import copy
import io
import warnings

import pytest
import torch
from helpers import (
    CLASSES,
    distance,
    seeded_gradients,
    toy_batch,
    toy_model,
    train_steps,
    update_of,
    weights_of,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from optimizers import ContraMuon, HTMuon, Muon, NewtonMuon

every_class = pytest.mark.parametrize("kind", CLASSES.values(), ids=CLASSES)


def start(kind, dtype=torch.float32, **options):
    model = toy_model(dtype=dtype, num_layers=1)
    return model, kind(model, lr=0.02, **options)


def snapshot(model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    return weights_of(model), saved["state"], [group["step"] for group in saved["param_groups"]]


def test_what_goes_to_adamw_follows_torchs_adamw_with_a_scheduler_that_cycles_the_rate():
    model, optimizer = start(ContraMuon, adamw_lr=0.01, adamw_weight_decay=0.3)
    ours = optimizer.param_groups[1]["params"]
    theirs = copy.deepcopy(ours)
    adamw = torch.optim.AdamW(theirs, lr=0.01, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.3)
    schedulers = [
        lr_scheduler.OneCycleLR(optimizer, 0.01, 10),
        lr_scheduler.OneCycleLR(adamw, 0.01, 10, cycle_momentum=False),
    ]
    for step in range(8):
        for parameter, grad in zip(model.parameters(), seeded_gradients(model, step), strict=True):
            parameter.grad = grad
        ours[step].grad = None
        for one, other in zip(ours, theirs, strict=True):
            other.grad = one.grad
        for each in (optimizer, adamw, *schedulers):
            each.step()
    assert_close(ours, theirs)


def test_groups_closures_and_settings_that_change():
    torch.manual_seed(0)
    first, second = (nn.Parameter(torch.zeros(4, 4)) for _ in range(2))
    grad, optimizer = torch.randn(4, 4), ContraMuon([first], lr=1, weight_decay=0, momentum=0)

    def closure():
        optimizer.zero_grad()
        (loss := ((first + second) * grad).sum() + 7).backward()
        return loss

    assert optimizer.step(closure) == 7
    optimizer.add_param_group({"params": second, "lr": 2, "contra": 1})
    optimizer.param_groups[0] |= {"ns_steps": 1, "lr": 3}
    optimizer.step(closure)
    assert_close(-first, update_of(ContraMuon, grad) + 3 * update_of(ContraMuon, grad, ns_steps=1))
    assert_close(-second, 2 * update_of(ContraMuon, grad, contra=1))


@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_run_goes_on_exactly_with_float32_state(kind, dtype):
    model, optimizer = start(kind, dtype)
    train_steps(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    copied = copy.deepcopy((model, optimizer))
    train_steps(model, optimizer, range(3, 6))
    resumed = start(kind, dtype)
    train_steps(*resumed, [9])
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    for other in (resumed, copied):
        train_steps(*other, range(3, 6))
        assert_close(snapshot(*other), snapshot(model, optimizer), rtol=0, atol=0)
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, optimizer = start(Muon)
    train_steps(model, optimizer, range(1))
    before, wider = snapshot(model, optimizer), toy_model(num_layers=1, model_dim=24)
    train_steps(wider, other := Muon(wider), range(1))
    with pytest.raises(ValueError, match=r"momentum_buffer of blocks\.0\.attn\.q\.weight has the shape \[24, 24\]"):
        optimizer.load_state_dict(other.state_dict())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["format"] = 2
    with pytest.raises(ValueError, match="format 2"):
        optimizer.load_state_dict(saved)
    assert_close(snapshot(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [ContraMuon, CLASSES["newton"]])
def test_a_grad_scaler_with_an_overflow_and_clipping_gives_the_plain_run(kind):
    (model, optimizer), (plain, plain_optimizer) = start(kind), start(kind)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(5):
        model.zero_grad()
        scaler.scale(model(*toy_batch(step)) * (torch.inf if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            plain_optimizer.zero_grad()
            plain(*toy_batch(step)).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            plain_optimizer.step()
    assert_close(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


@every_class
def test_parameters_with_no_gradient_are_left_alone_and_gradients_are_not_changed(kind):
    model, optimizer = start(kind)
    attention = model.blocks[0].attn
    attention.k.weight.requires_grad_(False)
    train_steps(model, optimizer, range(1))
    assert attention.k.weight not in optimizer.state
    resting = [attention.k.weight, attention.v.weight, attention.v.bias]
    before = copy.deepcopy([(p.detach(), optimizer.state.get(p, {})) for p in resting])
    model(*toy_batch(1)).backward()
    attention.v.zero_grad()
    grads = [copy.deepcopy(p.grad) for p in model.parameters()]
    optimizer.step()
    assert_close([(p.detach(), optimizer.state.get(p, {})) for p in resting], before, rtol=0, atol=0)
    assert_close([p.grad for p in model.parameters()], grads, rtol=0, atol=0)


def test_a_tied_weight_is_stepped_once_and_an_unfrozen_one_joins():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    optimizer, before = Muon(model, lr=1, weight_decay=0, momentum=0), weights_of(model)
    model[2].requires_grad_(True)
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 2})
    model(torch.randn(9, 4)).square().sum().backward()
    optimizer.step()
    assert_close(before["0.weight"] - model[0].weight, update_of(Muon, model[0].weight.grad))
    assert_close(before["2.weight"] - model[2].weight, 2 * update_of(Muon, model[2].weight.grad))
    assert_close(before["2.bias"] - model[2].bias, 2 * model[2].bias.grad.sign())


@every_class
def test_zero_gradients_keep_all_finite_and_later_steps_learn(kind):
    model, optimizer = start(kind)
    for step in range(2):
        optimizer.zero_grad()
        (0 * model(*toy_batch(step))).backward()
        optimizer.step()
    loss = model(*toy_batch(0))
    train_steps(model, optimizer, [0] * 5)
    assert all(value.isfinite().all() for state in optimizer.state.values() for value in state.values())
    assert model(*toy_batch(0)) < 0.99 * loss


@pytest.mark.parametrize("backend", ["float32", "eigen"])
@pytest.mark.parametrize("name", [name for name in CLASSES if name != "newton"])
def test_scale_leaves_the_direction_and_low_rank_or_fading_gradients_stay_bounded(name, backend):
    grad = torch.randn(12, 30, generator=torch.Generator().manual_seed(0))
    wanted = update_of(CLASSES[name], grad, backend=backend)
    for scale in (1e-7 if name == "muon" else 1e-13, 1e13):  # Muon has torch's eps
        found = update_of(CLASSES[name], scale * grad, backend=backend)
        assert distance(found / found.norm(), wanted / wanted.norm()) < 1e-4
    for each in (1e-17 * grad, 1e-24 * grad, 1e-42 * grad, grad[:, :1] * grad[:1], torch.eye(12, 30)[[0] * 12]):
        assert torch.linalg.matrix_norm(update_of(CLASSES[name], each, backend=backend), 2) < 1.6


@every_class
def test_steps_with_a_nan_change_nothing_and_are_reported_once(kind):
    (model, optimizer), clean = start(kind), start(kind)
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always")
        for step in range(4):
            optimizer.zero_grad()
            model(*toy_batch(9)).backward()
            model.proj.bias.grad[0] = (torch.nan, torch.inf)[step % 2]
            optimizer.step()
            train_steps(model, optimizer, [step])
    train_steps(*clean, range(4))
    assert_close(snapshot(model, optimizer), snapshot(*clean), rtol=0, atol=0)
    assert ["proj.bias is not finite" in str(report.message) for report in reports] == [True]


def test_failed_factorisations_are_reported_and_the_run_goes_on(monkeypatch):
    def fail(*_, **__):
        raise torch.linalg.LinAlgError

    grad = torch.randn(6, 9, generator=torch.Generator().manual_seed(0))
    wanted = update_of(HTMuon, grad)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    with pytest.warns(UserWarning, match="eigendecomposition failed"):
        assert_close(update_of(HTMuon, grad), wanted)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda x: (x * torch.nan, x.new_ones(x.shape[:-2])))
    (model, optimizer), (plain, muon) = start(NewtonMuon, period=1), start(NewtonMuon, period=99)
    with pytest.warns(UserWarning, match="Cholesky") as reports:
        train_steps(model, optimizer, range(3))
    train_steps(plain, muon, range(3))
    assert len(reports) == 1
    assert_close(weights_of(model), weights_of(plain))


def test_sparse_gradients_reach_adamw():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4))
    before = weights_of(model)
    model(torch.tensor([1, 3])).sum().backward()
    Muon(model).step()
    assert (model[0].weight != before["0.weight"]).any(1).tolist() == [False, True, False, True, False]


def test_compiled_steps_equal_eager_ones_and_schedules_compile_nothing(graphs):
    runs = [start(CLASSES["contra-soft"], compiled=compiled, backend="float32") for compiled in (True, False)]
    for model, optimizer in runs:
        graphs.clear()
        scheduler, counts = lr_scheduler.OneCycleLR(optimizer, 0.02, 10), []
        for step in range(7):
            for parameter, grad in zip(model.parameters(), seeded_gradients(model, step), strict=True):
                parameter.grad = grad
            model.blocks[0].attn.q.weight.grad = None if step == 3 else model.blocks[0].attn.q.weight.grad
            torch.compile(optimizer.step)() if step % 2 else optimizer.step()
            scheduler.step()
            counts.append(len(graphs))
        assert counts[0] == counts[-1] and (counts[0] > 0) == optimizer.compiled
    assert_close(snapshot(*runs[0]), snapshot(*runs[1]))
