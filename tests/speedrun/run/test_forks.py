"""Runs that start from another run's checkpoint."""

import pytest
import torch
from helpers import logged_losses, speedrun, toy_config
from supervised_runs import NEWTON, finish, make_home

import sample_gpt
import train_gpt
from optimizers.engine.saving import gather_state
from speedrun.errors import Refusal
from speedrun.run.forks import Fork

TOY = ["--layers=1", "--width=16", "--head-dim=8", "--seq-len=16", "--batch=6"]


def keep(home, *run, steps, **options):
    finish(home, *run, "--seed=1", "--checkpoint-dir=trunk", "--keep-at", *map(str, steps), **options)
    [log] = home.glob("logs/*.txt")
    return logged_losses(log)


def fork(home, *run, at, into="fork", **options):
    said = finish(home, *run, f"--from=trunk/kept-step-{at:06d}.pt", f"--log-dir={into}-logs", **options)
    return said, next(home.glob(f"{into}-logs/*.txt"), None)


def final_weights(folder):
    return sample_gpt.load_model(folder)[0].state_dict()


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    home = make_home(tmp_path_factory.mktemp("trunk"))
    return home, keep(home, *NEWTON, steps=[3, 16], ranks=1)


def check_unchanged_fork(home, losses, run, at, ranks):
    _, log = fork(home, *run, f"--checkpoint-dir=at-{at}", at=at, into=f"at-{at}", ranks=ranks)
    assert logged_losses(log) == {step: loss for step, loss in losses.items() if step >= at}
    torch.testing.assert_close(final_weights(home / f"at-{at}"), final_weights(home / "trunk"), rtol=0, atol=0)
    assert "afresh" not in log.read_text().rpartition("=" * 100)[2]
    return log


@pytest.mark.parametrize("at", [3, 16])  # before a step that measures, and at a validation
def test_an_unchanged_fork_is_the_unbroken_run_and_is_labelled(trunk, at):
    log = check_unchanged_fork(*trunk, NEWTON, at, ranks=1)
    assert f"NOT THE BENCHMARK: it is forked after step {at} from a run of newton;" in speedrun("verify", log)[1]
    assert "forked run" in speedrun("reproduce", log, "--seeds=1", "--out", log.parent / "again")[2]


@pytest.mark.long
def test_so_is_a_fork_of_frontier_in_each_phase_on_two_ranks(home):
    run, steps = ["--recipe=frontier", "--steps=40"], [1, 19, 26, 35]
    losses = keep(home, *run, steps=steps)
    for at in steps:
        check_unchanged_fork(home, losses, run, at, ranks=2)


def test_a_fork_may_change_its_stages_length_and_ranks_and_resumes_only_as_that_fork(trunk):
    home, run = trunk[0], ["--recipe=soap-muon", "--steps=30", "--checkpoint-dir=other", "--resume"]
    said, log = fork(home, *run, at=16, into="other", ranks=2)
    assert "New state starts afresh: Lookahead, Soap, TailAverage\n" in said and "seed=1 " in said
    assert min(losses := logged_losses(log)) == 16 and losses[16] == trunk[1][16] and losses[30] < losses[16]
    assert "forked from was step 16" in fork(home, *run, at=3, into="other", ranks=1, status=2)[0]
    assert "forked from was step 16" in finish(home, *run, ranks=1, status=2)


def forked_state(path, *options):
    config = toy_config(*options)
    saved = torch.load(path)
    vars(config).update(
        {key: saved["run"]["identity"][key] for key in vars(config).keys() & saved["run"]["identity"]}
        | {"recipe": config.recipe}
    )
    model, optimizer = train_gpt.set_up(config, torch.device("cpu"))
    return Fork(path, config).load(model, optimizer), gather_state(optimizer)["state"], saved


def test_state_is_kept_only_for_the_same_stage_and_new_state_starts_from_the_forks_weights(trunk):
    changes = ["--set=Nesterov=Momentum(0.9)", "--set=hidden.Decay.after=TailAverage(0.1, 0.5)"]
    fresh, state, saved = forked_state(trunk[0] / "trunk/kept-step-000016.pt", *NEWTON, *changes)
    name = "blocks.0.attn.q.weight"
    now, was = state[name], saved["optimizer"]["state"][name]
    assert fresh == ["Momentum", "TailAverage"] and was["momentum"].any() and not now["momentum"].any()
    assert torch.equal(now["covariance"], was["covariance"]) and torch.equal(now["average"], saved["model"][name])


def test_a_stage_whose_state_has_another_shape_starts_afresh(trunk):
    assert forked_state(trunk[0] / "trunk/kept-step-000016.pt", *NEWTON, "--set=mlp.proj.blocks=2")[0] == ["Newton"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps=12"], "a fork after step 16 is beyond its end"),
        (["--batch=12"], "batch_sequences is 6"),
        (["--seed=2"], "keeps the seed of its checkpoint, which is 1"),
        (["--keep-at=10", "--checkpoint-dir=unused"], "not one of this run's steps, 17 to 40"),
        (["--keep-at=20"], "--keep-at needs --checkpoint-dir"),
        (["--from=trunk"], "Give one checkpoint"),
        (["--from=trunk/weights.pt"], "is not the checkpoint of a run"),
    ],
)
def test_a_bad_fork_is_refused_before_torchrun_starts(trunk, monkeypatch, options, message):
    monkeypatch.chdir(trunk[0])
    run = ["--recipe=muon", "--steps=40", "--device=cpu", "--data=shards", *TOY, "--from=trunk/kept-step-000016.pt"]
    status, shown, said = speedrun("train", *run, *options)
    assert status == 2 and message in said and "torchrun" not in shown


def test_kept_checkpoints_are_not_replaced_by_another_run(home):
    (home / "trunk").mkdir()
    (home / "trunk/kept-step-000003.pt").write_text("another run's")
    assert "holds checkpoints" in finish(home, *NEWTON, "--checkpoint-dir=trunk", "--keep-at=3", ranks=1, status=2)
    with pytest.raises(Refusal, match="damaged"):
        Fork(home / "trunk/kept-step-000003.pt", toy_config())


def test_a_torch_optimizer_starts_afresh_in_a_fork_and_keeps_its_state_in_the_next(trunk, home):
    run = [*NEWTON, "--set=embed.Adam=TorchOptimizer(torch.optim.NAdam)"]
    first = f"--from={trunk[0]}/trunk/kept-step-000016.pt"
    assert "afresh: NAdam\n" in finish(home, *run, first, "--checkpoint-dir=trunk", "--keep-at=30", ranks=1)
    check_unchanged_fork(home, logged_losses(next(home.glob("logs/*.txt"))), run, at=30, ranks=1)
