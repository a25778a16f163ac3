"""`reproduce` on small scripts of our own, with real processes and real signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, documented_recipe, logged_losses, run, short_text, speedrun, write_shard
from sample_logs import verify

from speedrun.cli import speedrun_parser
from speedrun.data.shards import shard_header
from speedrun.experiments.published import agreement
from speedrun.experiments.reproduce import plan_reproduction
from speedrun.logs.reading import Run, Validation, read_runs, seed_line
from speedrun.logs.result import Evidence, score

RECORD = (ROOT / "tests/small_record.py").read_text()
ONE_RANK = ["--out=a", "--nproc-per-node=1"]
FROM_OPTION, GLOBALLY = "SEED = args.seed", ("random.seed(SEED)", "torch.manual_seed(SEED)")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "mes idées").mkdir()
    monkeypatch.chdir(home)
    write_shard(home / "data/text/t_train_1.bin", [1] * 8)
    return home


def script(*changes, name="record.py"):
    text = RECORD
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    Path(name).write_text(text)
    return name


def publish(*changes, seeds=(0, 1, 2), **variables):
    """The logs of a record, made without this project. The first is returned."""
    variables = {"RANK": "0", "WORLD_SIZE": "1", "LOG_DIR": "record"} | variables
    for seed in seeds:
        before = set(Path("record").glob("*"))
        assert not run(sys.executable, "-S", script(*changes), f"--seed={seed}", cwd=Path(), **variables).returncode
        [made] = set(Path("record").glob("*")) - before
        made.rename(f"record/{seed}.txt")
    return Path(f"record/{seeds[0]}.txt")


def planned(*arguments):
    return plan_reproduction(speedrun_parser().parse_args(["reproduce", *ONE_RANK, "--seeds=2", *map(str, arguments)]))


def passed(*arguments):
    given = planned(*arguments).attempt.reproduction
    return {name: value for name, value in given.variables.items() if value is not None}, given.arguments


def refusal(*arguments):
    status, _, said = speedrun("reproduce", *ONE_RANK, "--seeds=2", *arguments)
    assert status == 2 and not Path("a").exists(), said
    return said


def manifest():
    return json.loads(Path("a/attempt.json").read_text())


def wait_for_pause(process, seed):
    while not any("step:10/20" in log.read_text() for log in Path("a").glob(f"work/seed-{seed}-*/my-logs/*/*.txt")):
        assert process.poll() is None
        time.sleep(0.02)


def test_the_whole_way(monkeypatch):
    log = publish(LR="0.2", AVERAGE="1")
    Path("pause-1").touch()
    command = [sys.executable, "-m", "speedrun", "reproduce", log, "--seeds=2", *ONE_RANK, "--field=val_ema_loss"]
    shell = os.environ | {"AVERAGE": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "--", "--seed", "{seed}"], env=shell, stderr=subprocess.PIPE, text=True) as first:
        wait_for_pause(first, seed=1)
        first.send_signal(signal.SIGINT)
        told = first.stderr.read()
    assert first.returncode == 130 and manifest()["outcomes"] == {"0": "finished"}
    assert all(words in told for words in ("runs the code", "your shell: AVERAGE=1", "published log: LR=0.2", "STEPS"))
    assert "speedrun reproduce --out a" in verify("a")["refused"]
    assert "speedrun reproduce --out a" in speedrun("attempt", "--out=a")[2]
    for changed in (["--env=LR=0.3"], ["--", "--seed", "7"], [script((FROM_OPTION, "SEED = 1"))]):
        assert "all its runs must be alike" in speedrun("reproduce", "--out=a", *changed)[2]

    Path("pause-1").unlink()
    Path("record").rename("moved")
    monkeypatch.setenv("STEPS", "10")
    status, said, told = speedrun("reproduce", "--out=a")
    assert status == 0 and "Your shell's STEPS has no effect" in told and manifest()["starts"] == {"0": 1, "1": 2}
    assert "new:       val_ema_loss at step 20" in said and "n = 2" in said and "n = 3" in said and "AGREES" in said
    theirs = [read_runs(Path(f"moved/{seed}.txt"))[0].loss_at(20, "val_ema_loss") for seed in (0, 1)]
    assert verify("a")["losses"] == theirs and theirs[0] != theirs[1]
    assert (
        "val_ema_loss" in speedrun("compare", "a", "moved")[1] and f"{sum(theirs) / 2:.5f}" in speedrun("rank", "a")[1]
    )
    assert "is a reproduction" in speedrun("submit", "a", "--name=x")[2]
    assert "val_loss at step 15" in speedrun("reproduce", "--out=a", "--step=15", "--field=val_loss")[1]
    assert "no val_loss at step 14" in speedrun("reproduce", "--out=a", "--step=14")[2]
    Path("a/train_gpt.py").write_text(RECORD.replace(FROM_OPTION, "SEED = 1"))
    assert "has changed since it was frozen" in speedrun("reproduce", "--out=a", "--seeds=3")[2]


BY_VARIABLE = (FROM_OPTION, 'SEED = int(os.getenv("MY_SEED", "0"))')
BY_HELPER = (
    FROM_OPTION,
    'def env(name, default):\n    return int(os.environ.get(name, default))\nSEED = env("SEED", 0)',
)
BY_BOTH = (FROM_OPTION, 'SEED = int(os.environ.get("SEED", str(args.seed)))')
BY_FUNCTION = ("for _ in", "def set_seed(value):\n    torch.manual_seed(value + 1)\nset_seed(SEED)\nfor _ in")
NO_OPTIONS = ('parser.add_argument("--seed", type=int, default=0)', "")
UNSEEDED = [NO_OPTIONS, (FROM_OPTION, "SEED = None"), ("random.seed(SEED)", "pass")]
TRIALS = ("range(1)", "range(int(sys.argv[-1]) if len(sys.argv) > 1 else 1)")


@pytest.mark.parametrize(
    ("changes", "given", "wanted"),
    [
        ([], [], ({}, ["--seed", "{seed}"])),
        ([GLOBALLY], ["--", "--seed=1{seed}"], ({}, ["--seed=1{seed}"])),
        ([BY_FUNCTION], [], ({}, ["--seed", "{seed}"])),
        ([GLOBALLY, BY_VARIABLE], [], ({"MY_SEED": "{seed}"}, [])),
        ([GLOBALLY, BY_HELPER], [], ({"SEED": "{seed}"}, [])),
        ([GLOBALLY, BY_BOTH], ["--", "--seed", "{seed}"], ({}, ["--seed", "{seed}"])),
        ([GLOBALLY, (FROM_OPTION, "SEED = int(time.time())")], [], ({}, [])),
        ([GLOBALLY, (FROM_OPTION, "SEED = 2")], ["--seeds=1"], ({}, [])),
        (
            UNSEEDED,
            ["--env=LOG_DIR={a} $b", "--env=NCCL_DEBUG=INFO"],
            ({"LOG_DIR": "{a} $b", "NCCL_DEBUG": "INFO"}, []),
        ),
    ],
)
def test_each_run_gets_a_seed_of_its_own(monkeypatch, changes, given, wanted):
    monkeypatch.setenv("SEED", "5")
    assert passed(script(*changes), *given) == wanted


@pytest.mark.parametrize(
    ("changes", "given", "message"),
    [
        ([GLOBALLY], ["--", "--seed", "3"], "Pass `-- --seed {seed}` in place of '3'"),
        ([BY_VARIABLE], ["--env=MY_SEED=3"], "Pass `--env MY_SEED={seed}`"),
        (
            [BY_VARIABLE],
            ["--env=SEED={seed}"],
            "never reads the variable SEED. Leave it out. Each run gets its seed by",
        ),
        ([GLOBALLY, BY_BOTH], ["--env=SEED=3", "--", "--seed", "{seed}"], "Pass `--env SEED={seed}`"),
        ([GLOBALLY, (FROM_OPTION, "SEED = 2")], ["--", "--seed", "{seed}"], "comes from line 14, `SEED = 2`"),
        ([GLOBALLY, (FROM_OPTION, f"{FROM_OPTION}\nSEED = 2")], [], "`SEED = 2`"),
        ([(FROM_OPTION, "SEED = 2")], [], "`SEED = 2`"),
        ([("random.seed(SEED)", "torch.manual_seed(_)")], [], "`for _ in range(1):`"),
        ([BY_FUNCTION, ("set_seed(SEED)", "set_seed(1)")], [], "fixes its seed"),
        ([GLOBALLY, (FROM_OPTION, 'SEED = int(os.getenv("RUN", 0))')], [], "Pass `--env RUN={seed}`"),
        ([GLOBALLY, NO_OPTIONS, (FROM_OPTION, "SEED = int(sys.argv[1])")], [], "Pass `-- {seed}`"),
        ([*UNSEEDED, TRIALS], ["--", "--seed", "{seed}"], "only a number of trials"),
        (UNSEEDED, ["--", "3"], "reads no arguments"),
        ([], ["--", "--sead", "{seed}"], "unrecognized arguments: --sead"),
        ([], ["--env=LRR=1"], "Did you mean LR?"),
        ([], ["--env=LR"], "NAME=VALUE"),
        ([], ["--env=HF_TOKEN=abc"], "looks like a secret"),
        ([], ["--", "--api-key", "abc"], "looks like a secret"),
        ([('os.environ.get("LR", "0.1")', 'os.environ["LR"]')], [], "needs the variable LR"),
        ([], ["--nproc-per-node=3"], "one of 1, 2, 4, 8"),
        ([], ["--step=25"], "takes 20 steps"),
        ([("import time", "import time, far_away")], [], "imports far_away"),
        ([("data/text", "data/other")], [], "data/other/t_train_*.bin, which is not there"),
        ([("import time", "import time\ndist.init_process_group('nccl')")], ["--device=cpu"], "for the device cuda"),
        ([("import time", "import time(")], [], "is not Python"),
    ],
)
def test_what_would_waste_runs_is_refused_before_the_first(changes, given, message):
    assert message in refusal(script(*changes), *given)


def test_a_secret_of_the_shell_is_not_kept(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "abc")
    plan = planned(script(("import time", 'import time\nos.getenv("MY_API_KEY")')))
    assert "MY_API_KEY" not in plan.attempt.reproduction.variables


def test_the_published_log_gives_its_settings_and_its_like_are_found():
    log = publish(seeds=(0, 1), LR="0.2", STEPS="10")
    publish(seeds=(2,), LR="0.3", STEPS="10")
    shutil.copy(log, "record/copy.txt")
    assert passed(log)[0] == {"LR": "0.2", "STEPS": "10"} and len(planned(log).published) == 2
    assert len(planned("record.py", "--published", "record/2.txt").published) == 1
    shutil.copy("record.py", "record/train.py")
    log.write_text(log.read_text().replace("\n", " \n"))
    assert passed("record/train.py") == passed(log) == ({"LR": "0.2", "STEPS": "10"}, ["--seed", "{seed}"])
    assert "LR would be 0.5, and is 0.2 there" in refusal(log, "--env=LR=0.5")
    assert passed(log, "--env=LR=0.5", "--allow-differences")[0]["LR"] == "0.5"
    Path("record/README.md").write_text("`AVERAGE=0` is the base. Launch it with `LR=0.2 AVERAGE=1`.")
    assert "  --env AVERAGE=1\n" in refusal(log)
    Path("console.txt").write_text(log.read_text().rpartition("=" * 100)[2])
    assert "nor a log that starts with its source" in refusal("console.txt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_gives_the_same_script(encoding):
    for path in (publish(seeds=(0,)), Path("record.py")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
        assert planned(path).launch.script.text == RECORD


def test_a_clones_table_gives_the_scored_step_and_its_shards_are_used():
    track = Path("clone/records/track_3_optimization")
    (track / "results").mkdir(parents=True)
    publish().parent.rename(track / "results/idea")
    Path("data").rename("clone/data")
    (track / "README.md").write_text("| # | Steps |\n| 7 | 15 | 4.1 (n=9)✓ | [log](results/idea/1.txt) |\n")
    (plan := planned(track / "results/idea/0.txt")).find_data(None)
    assert plan.attempt.scored_step == 15 and plan.attempt.linked_data == str(Path("clone/data/text").absolute())


@pytest.mark.parametrize(
    ("new", "old", "is_benchmark", "words"),
    [
        ([3.279, 3.277], [3.278, 3.280, 3.279], True, "AGREES: the new mean less the published is -0.00100 ± 0.00335"),
        ([3.29], [3.278, 3.280, 3.279], True, "DOES NOT AGREE: the new mean less the published is +0.01100 ± 0.00497"),
        ([3.283], [3.279], True, "DOES NOT AGREE: the new mean less the published is +0.00400 ± 0.00360"),
        ([3.283], [3.279], False, "UNCLEAR"),
        ([3.279, float("inf")], [3.279], True, "DOES NOT AGREE: a run diverged"),
    ],
)
def test_the_verdict(new, old, is_benchmark, words):
    def result(losses):
        return score(Evidence([Run(Path(), validations={5: Validation({"val_loss": one}, 1)}) for one in losses]), 5)

    lines, disagrees = agreement(result(new), result(old), is_benchmark)
    assert lines[0].startswith(words) and disagrees == words.startswith("DOES NOT")


@pytest.mark.parametrize("command", [["attempt"], ["sweep", "--seeds=1", "muon"], ["bundle", "--recipe"]])
def test_a_training_script_is_not_run_as_a_recipe(command):
    log = publish(seeds=(0,))
    Path("host.py").write_text(f"RECIPE = open('ran', 'w')\n{(ROOT / 'tests/small_host.py').read_text()}")
    Path("ours.py").write_text(f"open('ran', 'w')\nRECIPE = dict(\n{seed_line(0)}\n)")
    for given in (log, "host.py", "ours.py", "record.py"):
        status, _, said = speedrun(*command, given, "--out=a", "--device=cpu")
        assert status == 2 and f"speedrun reproduce {given} " in said and not Path("ran").exists()


def test_a_recipe_is_sent_to_attempt():
    Path("idea.py").write_text(documented_recipe())
    assert "`speedrun attempt` runs it" in refusal("idea.py")


@pytest.mark.long
def test_only_the_first_trial_of_a_launch_is_run_and_modules_come_along():
    Path("lib/tools").mkdir(parents=True)
    Path("lib/tools/__init__.py").touch()
    Path("helper.py").write_text("import tools\nTRIALS = 3\n")
    trials = [("import time", "import time, helper"), ("range(1)", "range(helper.TRIALS)")]
    trials += [("seed(SEED)", "seed(SEED + _)"), ("pause-{SEED}", "pause-{_}")]
    Path("pause-1").touch()
    status, said, told = speedrun("reproduce", script(*trials), "--seeds=2", "--modules=lib", *ONE_RANK)
    assert status == 0 and "no published log" in said, told
    assert verify("a")["losses"] == [logged_losses(publish(seeds=(seed,)))[20] for seed in (0, 1)]
    assert speedrun("plot", "a", "record")[0] == 0


@pytest.mark.long
@pytest.mark.parametrize(("printed", "how"), [("{SEED % 1}", "both print the seed 0"), ("", "have the same losses")])
def test_a_seed_that_has_no_effect_stops_the_runs(printed, how, monkeypatch):
    monkeypatch.setattr("speedrun.experiments.runner.count_processors", lambda _: 1)
    given = script(("seed(SEED)", "seed(SEED % 1)"), ("seed={SEED}", f"seed={printed}"))
    status, _, said = speedrun("reproduce", given, "--seeds=4", *ONE_RANK)
    assert status == 2 and how in said and len(manifest()["starts"]) == 2
    assert how in verify("a")["refused"] and how in speedrun("reproduce", "--out=a")[2]


@pytest.mark.long
def test_other_settings_stop_the_first_run_early():
    hidden = ('float(os.environ.get("LR", "0.1"))', 'float(*os.environ.get("LR", "0.1").split())')
    log = publish(hidden, LR="0.2")
    Path("pause-0").touch()
    status, _, said = speedrun("reproduce", log, "--seeds=1", *ONE_RANK)
    assert status == 2 and "lr is 0.1, not 0.2" in said and not manifest()["outcomes"]
    Path("pause-0").unlink()
    status, said, _ = speedrun("reproduce", "--out=a", "--allow-differences")
    assert status == 1 and "NOT THE PUBLISHED SETTINGS: lr is 0.1" in said and "DOES NOT AGREE" in said


@pytest.mark.long
def test_a_crash_is_retried_and_a_script_may_stop_early_and_log_elsewhere(home):
    stops = (
        "        weight +=",
        "        assert not Path('../../../broken').exists()\n        if step == 15: break\n        weight +=",
    )
    Path("broken").touch()
    status, said, _ = speedrun("reproduce", script(stops), "--seeds=1", f"--env=LOG_DIR={home}/far", *ONE_RANK)
    assert status == 1 and "Seed 0 crashed" in said and "nothing is compared" in said
    Path("broken").unlink()
    assert speedrun("reproduce", "--out=a", "--retry-crashed", "--seeds=2")[0] == 0
    assert (verify("a")["step"], verify("a")["n"]) == (15, 2)
    assert speedrun("extract", "a/seed-0.txt")[1] == Path("record.py").read_text()
    Path("a/seed-1.txt").unlink()
    assert speedrun("reproduce", "--out=a", "--retry-crashed")[0] == 0 and manifest()["starts"] == {"0": 2, "1": 2}


@pytest.mark.long
def test_a_run_is_stopped_when_it_diverges():
    given = script(("weight = 0.0", "weight = float('nan')"))
    Path("pause-0").touch()
    status, said, _ = speedrun("reproduce", given, "--seeds=1", *ONE_RANK)
    assert status == 1 and "Seed 0 diverged" in said and verify("a")["status"] == 1


@pytest.mark.long
def test_a_run_that_outlives_its_launcher_is_kept():
    Path("pause-0").touch()
    with subprocess.Popen([sys.executable, "-m", "speedrun", "reproduce", script(), "--seeds=1", *ONE_RANK]) as first:
        wait_for_pause(first, seed=0)
        first.kill()
    Path("pause-0").unlink()
    assert speedrun("reproduce", "--out=a")[0] == 0 and manifest()["starts"] == {"0": 1} and verify("a")["step"] == 20


@pytest.mark.long
def test_fineweb_is_fetched_for_a_script_that_looks_for_it_by_a_variable(hub):
    for name in ("val_000000", "train_000001"):
        hub.files[f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/fineweb_{name}.bin"] = shard_header(2) + b"\1\0\2\0"
    given = script(('"data/text/t_train_*.bin"', """f"{os.getenv('DATA_DIR', 'shards')}/fineweb_train_*.bin\""""))
    done = run(sys.executable, "-m", "speedrun", "reproduce", given, "--seeds=1", *ONE_RANK, cwd=Path(), **hub.env)
    assert done.returncode == 0 and len(hub.downloads) == len(list(Path("data/fineweb10B").glob("*.bin"))) == 2


@pytest.mark.long
def test_a_script_with_upstreams_anatomy_on_two_ranks():
    for name in ("t_val_0", "t_train_1"):
        write_shard(Path(f"data/text/{name}.bin"), list(range(256)) * 8)
    status, _, said = speedrun("reproduce", ROOT / "tests/small_host.py", "--seeds=2", "--out=a", "--nproc-per-node=2")
    assert status == 0 and "fixes no seed" in said and len(set(verify("a")["losses"])) == 2


@pytest.mark.long
def test_our_own_logs_give_their_losses_again(home):
    options = ["--device=cpu", "--steps=2", "--seeds=2", "--nproc-per-node=1"]
    assert speedrun("attempt", "muon", short_text(home), *options, "--out=ours")[0] == 0
    status, said, told = speedrun("reproduce", "ours/seed-1.txt", "--seeds=2", *ONE_RANK)
    assert status == 0 and verify("a")["losses"] == verify("ours")["losses"] and "digit for digit" in said, told
    assert "holds an attempt of a recipe" in speedrun("reproduce", "--out=ours")[2]


@pytest.mark.long
@pytest.mark.parametrize("release", ["0.3.1", "0.4.0"])
def test_the_scripts_of_earlier_releases_get_their_seeds(release):
    shutil.unpack_archive(ROOT / f"tests/stored/{release}.tar.xz", "old", filter="data")
    status, _, told = speedrun("reproduce", "old/attempt/train_gpt.py", "--seeds=1", "--first-seed=3", *ONE_RANK)
    assert status == 0 and read_runs(Path("a/seed-3.txt"))[0].seed == 3, told
