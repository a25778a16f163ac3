"""The process that runs a training script on the null GPU, and marks its steps in the trace."""

import copy
import faulthandler
import itertools
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from benchmarks.null_gpu.device import mark, note, replace, stand_in, switch_on
from optimizers.engine.collectives import LateRead, sum_over_ranks
from speedrun.bundle.toy_runs import LoadedScript
from speedrun.data.sources import MadeUpText
from speedrun.run.attention import choose_attention


def leave(status: int) -> NoReturn:
    """At once, whatever threads and collectives are under way."""
    stand_in().null_flush()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def take_tour(path: str, visits: list[int]) -> None:
    """Run the training loop of a script of ours on the steps `visits` only, each twice and then a validation.

    The interval "step" lies between the two backward passes. So it holds one update, one refresh and one set of passes.
    """
    script = LoadedScript(Path(path).read_text("utf-8"), path)
    config = copy.copy(script.CONFIG)
    order = [t for t in visits for _ in range(2)]

    class Guide(script.Monitor):  # type: ignore[name-defined]
        def start(self, model: Any, optimizer: Any) -> None:
            super().start(model, optimizer)
            print(f"Attention: {choose_attention(model, config, device)}")  # whichever rank this is
            optimizer.zero_grad()

        def resume(self) -> int:
            # The optimizer has its schedules by now, and keeps the run's real length.
            vars(config).update(steps=len(order), validates_at=lambda step: step % 2 == 0)
            self.go_to(0)
            return 0

        def go_to(self, done: int) -> None:
            self.is_repeat = done % 2 == 1
            self.optimizer.t = order[done]
            self.optimizer.zero_grad()  # which arms the measurements of that step
            note("part model")

        def backpropagated(self, summed_loss: Tensor) -> None:
            LateRead(sum_over_ranks(summed_loss.view(-1)))  # as the project's trainer does
            if hasattr(self.optimizer, "finish_refresh"):
                self.optimizer.finish_refresh()  # as the update is about to
            mark("step" if self.is_repeat else "between")
            note("part optimizer")

        def validated(self, step: int, losses: dict[str, float]) -> None:
            super().validated(step, losses)
            mark("validation" if step else "warm-up")

        def between_steps(self, step: int) -> None:
            if step < len(order):
                self.go_to(step)

    vars(config).update(data=MadeUpText(config.vocab_size, config.batch_tokens), val_tokens=config.batch_tokens)
    with script.process_group(config.device) as device:
        script.train(config, device, Guide(config, ""))


def follow(path: str, steps: int, passes: int) -> None:
    """Run any script from its start. Each of its steps ends with `passes` backward passes."""
    counter, real_backward = itertools.count(1), torch.autograd.backward

    def backward(*args: Any, **kwargs: Any) -> None:
        real_backward(*args, **kwargs)
        step, part = divmod(next(counter), passes)
        if not part:
            mark("step")
            if step > steps:  # one more, so that other threads finish their part of the last
                leave(0)

    replace(torch.autograd, backward=backward)
    sys.argv, sys.path[0] = [path], str(Path(path).parent)
    runpy.run_path(path, run_name="__main__")


def main() -> None:
    faulthandler.enable(all_threads=False)
    job = json.loads(Path("job.json").read_text())
    switch_on(Path("trace").resolve(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        (take_tour if "visits" in job else follow)(**job)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            leave(1)
    leave(0)


if __name__ == "__main__":
    main()
