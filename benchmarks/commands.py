"""Time each command as a user types it, start-up included, on a small input and then a large one.

    python -m benchmarks.commands [--only COMMAND …]

`data fetch` is left out, since its time is the network's; so are `bench` and `gpu-report`, which print their own.
"""

import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path

from speedrun.errors import Refusal, brief_errors
from speedrun.run.config import validates_at
from speedrun.run.options import Parser, trainer_parser

TINY = "--preset tiny --device cpu"
ONE_RANK = f"{TINY} --nproc-per-node 1"
# Each may read what the lines before it wrote.
LINES = (
    "recipes",
    "recipes frontier",
    "spectrum methods",
    "spectrum contra-soft",
    "bundle muon --out muon.py",
    "bundle frontier --out frontier.py",
    "data tokenize 0.1MB.txt --tokenizer bytes --out small",
    "data tokenize 100MB.txt --tokenizer bytes --out large",
    f"train {TINY} --recipe muon --steps 1",
    f"train {TINY} --checkpoint-dir saved",
    f"train {ONE_RANK} --recipe muon --steps 1 --compile --seed 0",
    f"train {ONE_RANK} --recipe muon --steps 1 --compile --seed 1",  # from the compiler's cache
    f"doctor {TINY} --recipe muon",
    f"doctor {TINY} --recipe frontier",
    "sample tiny.pt",
    "sample 124M.pt",
    f"attempt muon {ONE_RANK} --steps 2 --seeds 1 --out one",
    f"attempt muon {ONE_RANK} --steps 2 --seeds 8 --out eight",
    "submit one --name one --not-benchmark",
    "submit eight --name eight --not-benchmark",
    f"sweep muon contra {ONE_RANK} --steps 2 --seeds 1 --out pair",
    f"sweep frontier --ablate {ONE_RANK} --steps 2 --seeds 1 --out ablation",
    f"sweep frontier --ablate {ONE_RANK} --steps 2 --seeds 1 --out ablation --json",  # with nothing left to run
    "screen contra --steps 2 --seeds 2",
    "screen contra",
    f"search muon {ONE_RANK} --steps 2 --space hidden.lr=log(0.01,0.1) --trials 2 --seeds 2 --out few",
    f"search muon {ONE_RANK} --steps 2 --space hidden.lr=log(0.01,0.1) --trials 20 --seeds 2 --out many",
    "reproduce one/seed-0.txt --nproc-per-node 1 --seeds 1 --out again",
    "rank pair/muon pair/contra",
    "extract 8-logs/0.txt",
    *(f"{command} {count}-logs" for command in ("verify", "plot", "compare 8-logs") for count in (8, 1000)),
)


def time_command(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Its seconds, and the megabytes that its largest process held at most."""
    with tempfile.TemporaryFile() as said:
        start, command = time.perf_counter(), [sys.executable, "-m", "speedrun", *arguments]
        process = subprocess.Popen(command, cwd=folder, stdout=said, stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            said.seek(0)
            raise Refusal(f"`speedrun {shlex.join(arguments)}` failed:\n{said.read().decode()}")
    return seconds, usage.ru_maxrss / 1024


def write_inputs(folder: Path) -> None:
    """In a process of its own, since a child's peak of memory starts at its parent's."""
    from speedrun.bundle.script import write_script
    from speedrun.logs.reading import LOG_SEPARATOR, with_seed
    from speedrun.run.checkpoints import save_tensors
    from speedrun.run.preflight import config_elsewhere
    from train_gpt import build_model

    script = write_script(config := config_elsewhere(trainer_parser("").parse_args(["--recipe=frontier"])))
    for megabytes in (0.1, 100):
        (folder / f"{megabytes}MB.txt").write_text(script * round(1e6 * megabytes / len(script)), "utf-8")
    chance, steps = random.Random(0), [step for step in range(config.steps + 1) if validates_at(config, step)]
    for count in (8, 1000):
        (logs := folder / f"{count}-logs").mkdir()
        for seed in range(count):
            losses = {step: chance.gauss(3.27 + 7.5 * (1 - step / config.steps) ** 4, 0.0013) for step in steps}
            lines = [
                f"step:{t}/{config.steps} val_loss:{loss:.5f} train_time:{t / 5:.3f}s" for t, loss in losses.items()
            ]
            parts = [with_seed(script, seed), LOG_SEPARATOR, "Running PyTorch", LOG_SEPARATOR, *lines]
            (logs / f"{seed}.txt").write_text("\n".join(parts) + "\n", "utf-8")
    for name, sizes, seq_len in (("tiny", (320, 3, 96, 32), 64), ("124M", (50304, 12, 768, 128), 1024)):
        about = {"sizes": {"vocab_size": sizes[0], "head_dim": sizes[3], "seq_len": seq_len}, "older_model": False}
        save_tensors(
            folder / f"{name}.pt", "final weights", about | {"model": build_model("muon", *sizes).state_dict()}
        )


def main() -> None:
    parser = Parser(prog="python -m benchmarks.commands", description=__doc__)
    commands = list(dict.fromkeys(line.split()[0] for line in LINES))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=commands,
        default=commands,
        help="`submit` and `reproduce` need `attempt`, and `rank` needs `sweep`",
    )
    wanted = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"
        (writer := Process(target=write_inputs, args=(Path(scratch),))).start()
        writer.join()
        for line in (line for line in LINES if line.split()[0] in wanted):
            seconds, megabytes = time_command(line.split(), Path(scratch))
            print(f"{seconds:6.1f} s {megabytes:6.0f} MB  {line}", flush=True)


if __name__ == "__main__":
    with brief_errors():
        main()
