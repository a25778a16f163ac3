"""Errors that end a command with a line or two, and no traceback."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

FIRST_RANK_HEAD_START_S = 10


class Refusal(Exception):
    """Something that the user can put right. The message names the cause and the way out."""


class Diverged(Refusal):
    """A loss or a gradient is not finite."""


class Stopped(Refusal):
    """The run was told to stop, and has."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def stop(message: object, status: int, wait: bool = True) -> NoReturn:
    # Ranks come to the same refusal, and torchrun ends the others once one exits: the first speaks for all.
    if wait and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(FIRST_RANK_HEAD_START_S)
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


@contextmanager
def brief_errors(*expected: type[Exception]) -> Iterator[None]:
    brief: tuple[type[Exception], ...] = (Refusal, OSError, *expected)
    try:
        yield
    except Stopped as stopped:
        if os.environ.get("RANK", "0") == "0":
            print(f"The run has {stopped}", file=sys.stderr, flush=True)
        sys.exit(stopped.status)
    except BrokenPipeError:  # as after `| head`; the flush at exit must not complain of it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except brief as error:
        stop(error, 1 if isinstance(error, Diverged) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
