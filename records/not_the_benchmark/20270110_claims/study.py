"""python study.py SHARDS OUT: run the study of PLAN.md, and print its tables. Repeat it after an interruption."""

import json
import math
import subprocess
import sys
from pathlib import Path

from speedrun.logs.rules import mean, paired_difference

VARIANTS = Path(__file__).resolve().parent / "variants"
MODELS = {
    "track3": ["plain", "contra_muon", "contra_to_soft", "newton_published", "newton_after", "toned"],
    "paper": ["paper_muon", "paper_newton"],
}
RIVALS = {"contra_to_soft": "contra_muon"}  # besides Muon
STEPS, MORE_STEPS = 600, 750
shards, out = sys.argv[1:]


def speedrun(*arguments):
    command = [sys.executable, "-m", "speedrun", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def sweep(variants, folder, options):
    """The losses of each variant, which is a name and its changes."""
    named = {variant: " ".join([f"{variant[0]}.py", *variant[1:]]) for variant in variants}
    said = speedrun("sweep", *(VARIANTS / name for name in named.values()), "--out", folder, "--json", *options)
    losses = {row["variant"]: [loss or math.inf for loss in row["losses"]] for row in json.loads(said)}
    return {variant: losses[name] for variant, name in named.items()}


def best_of(losses, name):
    return min((variant for variant in losses if variant[0] == name), key=losses.get)


def tune(names, folder, options):
    rates = [(name, f"hidden.lr*={factor}") for name in names for factor in (0.5, 1, 2)]
    losses = sweep(rates, folder, [*options, "--seeds", 1])
    decays = [(*best_of(losses, name), f"hidden.rate*={factor}") for name in names for factor in (0.25, 3)]
    losses |= sweep(decays, folder, [*options, "--seeds", 1])
    for name in names:
        print("tuning:", name, *(f"{loss[0]:.4f}" for variant, loss in losses.items() if variant[0] == name))
    return [best_of(losses, name) for name in names]


def loss_per_log_step(muon, losses, folder, options):
    changes = [word for change in muon[1:] for word in ("--set", change)]
    longer = ["--steps", MORE_STEPS, "--first-seed", 1, "--seeds", 2, "--out", folder]
    speedrun("attempt", VARIANTS / f"{muon[0]}.py", *changes, *longer, *options)
    [row] = json.loads(speedrun("rank", folder, "--json"))
    return (mean(losses[:2]) - row["mean"]) / math.log(MORE_STEPS / STEPS)


def study(names, folder, options):
    chosen = tune(names, folder / "tuning", options)
    final = sweep(chosen, folder / "final", [*options, "--first-seed", 1, "--seeds", 3])
    losses = {variant[0]: found for variant, found in final.items()}
    slope = loss_per_log_step(chosen[0], losses[names[0]], folder / "longer", options)
    print(f"Muon: {mean(losses[names[0]]):.4f} with {chosen[0][1:]}; 1% more steps lower it by {slope / 100:.5f}")
    for name, *changes in chosen[1:]:
        for rival in filter(None, [names[0], RIVALS.get(name)]):
            gap, interval = paired_difference(losses[name], losses[rival])
            saved = [f"{1 - math.exp(one / slope):.1%}" for one in (gap, gap + interval, gap - interval)]
            print(f"{name} less {rival}: {gap:+.4f} ± {interval:.4f}; steps saved, least, most:", *saved, *changes)


for batch in (16, 64):
    for model, names in MODELS.items():
        print(f"# {model}, batches of {batch}", flush=True)
        study(names, Path(out, f"{model}-{batch}"), ["--preset", "proxy", "--batch", batch, "--data", shards])
