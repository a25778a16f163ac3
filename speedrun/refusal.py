"""Ending a command with a line or two, and no traceback."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

FIRST_RANK_HEAD_START_S = 10


class Refusal(Exception):
    """Something that the user can put right. The message names the cause and the way out."""

    status = 2


class Diverged(Refusal):
    status = 1


def stop(message: object, status: int) -> NoReturn:
    # Ranks come to the same refusal, and torchrun ends the others once one exits: the first speaks for all.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(FIRST_RANK_HEAD_START_S)
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


@contextmanager
def brief_errors(*expected: type[Exception]) -> Iterator[None]:
    brief: tuple[type[Exception], ...] = (OSError, *expected)
    try:
        yield
    except Refusal as refusal:
        stop(refusal, refusal.status)
    except brief as error:
        stop(error, Refusal.status)
    except KeyboardInterrupt:
        sys.exit(130)
