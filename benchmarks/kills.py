"""Kill a run at random moments, resume it each time, and compare its losses and weights with an unbroken run's."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from speedrun.errors import Refusal, brief_errors
from speedrun.logs.reading import read_runs
from speedrun.run.checkpoints import WEIGHTS_FILE, CheckpointFolder, load_tensors
from speedrun.run.options import Parser, positive_int

STEPS_A_KILL, SAVE_EVERY = 5, 3


def children(pid: int) -> list[int]:
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Victim:
    """One start of the trainer, with its logs and checkpoints in `home`."""

    def __init__(self, home: Path, options: list[str]) -> None:
        self.home, self.folder = home, CheckpointFolder(home / "saved")
        command = [sys.executable, "-m", "speedrun", "train", *options, "--seed=0", "--resume", f"--log-dir={home}"]
        with (home / "console.out").open("wb") as console:
            saving = [f"--checkpoint-dir={self.folder.path}", f"--checkpoint-every={SAVE_EVERY}"]
            self.process = subprocess.Popen([*command, *saving], stdout=console, stderr=console)

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while self.process.poll() is None and not condition():
            time.sleep(0.001)

    def is_saving(self) -> bool:
        return any(self.folder.path.glob(".step-*.partial"))

    def kill(self, chance: random.Random, in_a_save: bool) -> bool:
        """Rank 0 as it saves, or else any rank or the launcher. Returns whether a checkpoint was cut off."""
        before, launcher = self.folder.checkpoints()[-1:], self.process.pid
        self.wait_for(lambda: self.folder.checkpoints()[-1:] != before)
        if self.process.poll() is not None:
            raise Refusal(f"the run ended before it was killed:\n{(self.home / 'console.out').read_text()}")
        ranks = children(launcher)
        if in_a_save:
            self.wait_for(self.is_saving)
        else:
            time.sleep(chance.uniform(0, 0.5))
        with suppress(ProcessLookupError):
            os.kill(ranks[0] if in_a_save else chance.choice([launcher, *ranks]), signal.SIGKILL)
        self.process.wait()
        return self.is_saving()

    def outcome(self) -> tuple[dict[int, dict[str, float]], dict[str, list]]:
        if self.process.wait():
            raise Refusal(f"the run failed:\n{(self.home / 'console.out').read_text()}")
        [run] = [run for log in self.home.glob("*.txt") for run in read_runs(log)]
        weights = load_tensors(self.folder.path / WEIGHTS_FILE, "final weights")["model"]
        losses = {step: validation.losses for step, validation in run.validations.items()}
        return losses, {name: weight.tolist() for name, weight in weights.items()}


def main() -> int:
    parser = Parser(prog="python -m benchmarks.kills", description=__doc__, epilog="Other options go to the trainer.")
    parser.add_argument("--kills", type=positive_int, default=20, metavar="N", help="default: %(default)s")
    own, options = parser.parse_known_args()
    options, chance = [f"--steps={STEPS_A_KILL * (own.kills + 2)}", *options], random.Random(0)
    with tempfile.TemporaryDirectory() as broken, tempfile.TemporaryDirectory() as unbroken:
        cut_off = sum(Victim(Path(broken), options).kill(chance, kill % 3 == 0) for kill in range(own.kills))
        found, wanted = (Victim(Path(home), options).outcome() for home in (broken, unbroken))
    verdict = "are those of the unbroken run, bit for bit" if found == wanted else "DIFFER from the unbroken run's"
    print(f"{own.kills} kills, {cut_off} of them inside a save. The losses and the final weights {verdict}.")
    return int(found != wanted)


if __name__ == "__main__":
    with brief_errors():
        sys.exit(main())
