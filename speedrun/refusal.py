"""Ending a command with a line or two, and no traceback."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

FIRST_RANK_HEAD_START_S = 10


class Refusal(SystemExit):
    """Something that the user can put right. The message names the cause and the way out."""


class Diverged(Refusal):
    """A loss or a gradient is not finite."""


def stop(message: object, status: int) -> NoReturn:
    # Ranks come to the same refusal, and torchrun ends the others once one exits: the first speaks for all.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(FIRST_RANK_HEAD_START_S)
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


@contextmanager
def brief_errors(*expected: type[Exception]) -> Iterator[None]:
    brief: tuple[type[BaseException], ...] = (Refusal, OSError, *expected)
    try:
        yield
    except brief as error:
        stop(error, 1 if isinstance(error, Diverged) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
