"""Hear SIGTERM and Ctrl-C, so that the ranks can stop together after a step."""

import ctypes
import os
import signal
import sys
import threading
import time

LEAST_PATIENCE_S = 8
PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    """torchrun gives each rank a session of its own. If it were killed, they would keep the GPUs and the folder."""
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


class StopRequest:
    """The handler only notes the signal. Ranks that cannot agree on it, since one has died, leave on their own."""

    def __init__(self) -> None:
        self.heard, self.agreed, self.is_saving = 0, False, False
        self.longest_pause, self.last_progress = 0.0, time.monotonic()

    def listen(self) -> None:
        self.last_progress = time.monotonic()
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)  # a handler cannot run inside a stuck collective
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.note)
        threading.Thread(target=self.leave_if_stuck, args=(reading,), daemon=True).start()

    def note(self, number: int, frame: object) -> None:
        self.heard = number

    def progressed(self) -> None:
        now = time.monotonic()
        self.longest_pause, self.last_progress = max(self.longest_pause, now - self.last_progress), now

    def leave_if_stuck(self, reading: int) -> None:
        while (number := os.read(reading, 1)[0]) not in (signal.SIGINT, signal.SIGTERM):
            pass
        while not self.agreed:
            time.sleep(0.25)
            patience = max(LEAST_PATIENCE_S, 3 * self.longest_pause)
            is_late = self.longest_pause and time.monotonic() - self.last_progress > patience
            if is_late and not (self.agreed or self.is_saving):
                print("error: told to stop, but the other ranks do not answer", file=sys.stderr, flush=True)
                os._exit(128 + number)
