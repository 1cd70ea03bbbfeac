"""Named as torch's module is, so that a stack shows the same wait."""

import time


def wait(lock):
    while lock.exists():
        time.sleep(0.1)
