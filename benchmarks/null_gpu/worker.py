"""The process that runs a training script on the null GPU, and marks its steps in the trace."""

import faulthandler
import itertools
import json
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from benchmarks.null_gpu.device import mark, note, replace, stand_in, switch_on
from optimizers.engine.collectives import sum_over_ranks
from optimizers.late_read import LateRead
from speedrun.bundle.toy_runs import LoadedScript
from speedrun.data.sources import MadeUpText
from speedrun.run.machine import choose_attention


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
    config = script.CONFIG
    batch_tokens = config.batch_sequences * config.seq_len
    order = [t for t in visits for _ in range(2)]

    class Guide(script.Monitor):  # type: ignore[name-defined]
        def start(self, model: Any, optimizer: Any) -> None:
            super().start(model, optimizer)
            print(f"Attention: {choose_attention(model, optimizer, config, device)}")  # whichever rank this is

        def steps(self) -> Iterator[int]:
            # The optimizer has its schedules by now, and keeps the run's real length.
            script.definitions["validates_at"] = script.definitions["validates_at_"] = lambda _, step: step % 2 == 0
            yield 0
            for done, t in enumerate(order):
                self.is_repeat, self.optimizer.t = done % 2 == 1, t
                self.optimizer.zero_grad()  # which arms the measurements of that step
                note("part model")
                yield done + 1

        def backpropagated(self, summed_loss: Tensor) -> None:
            LateRead(sum_over_ranks(summed_loss.view(-1)))  # as the project's trainer does
            if hasattr(self.optimizer, "finish_refresh"):
                self.optimizer.finish_refresh()  # as the update is about to
            mark("step" if self.is_repeat else "between")
            note("part optimizer")

        def validated(self, step: int, losses: dict[str, float]) -> None:
            super().validated(step, losses)
            mark("validation" if step else "warm-up")

    vars(config).update(data=MadeUpText(config.vocab_size, batch_tokens), val_tokens=batch_tokens)
    with script.process_group(config.device) as device:
        script.train(config, device, Guide(config, ""))


def follow(path: str, steps: int, passes: int, arguments: Sequence[str] = ()) -> None:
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
    sys.argv, sys.path[0] = [path, *arguments], str(Path(path).parent)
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
