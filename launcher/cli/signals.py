"""Turns a request to stop into KeyboardInterrupt on the main thread, at a moment when that is safe."""

import signal
import traceback
from types import FrameType

RETRY_SECONDS = 0.01


def interrupt_on_stop_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(number, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    _, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    if number == signal.SIGALRM and not interval:
        return  # It was already on its way when the request was raised.
    # An exception inside the import machinery can be swallowed with its lock held, and then threads deadlock.
    if any("importlib._bootstrap" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)):
        # It repeats, since Python misses a signal that comes just before a blocking call.
        signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS, RETRY_SECONDS)
    else:
        raise KeyboardInterrupt
