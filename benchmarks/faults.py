"""Seeded rounds that kill or stop the launcher, a keeper or its child at a random moment, or break the engine."""

import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import commands, note, publish
from support.faults import BREAK, STEPS, Round, play_round, play_round_in_step, play_round_of_swaps
from support.models import write_model

ROUNDS = 90 if "--short" in sys.argv else 1200
AT_ONCE = 4
TIMED_ROUNDS = 10
MOMENTS = ("start", "start", "swap", *STEPS)


def play(seed):
    step = MOMENTS[seed % len(MOMENTS)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            if step in STEPS:
                outcome = play_round_in_step(seed, step, Path(folder))
            elif step == "swap":
                outcome = play_round_of_swaps(seed, Path(folder))
            else:
                env = {**commands.scripted("talk:0.4"), "STOKER_HOME": folder}
                outcome = play_round(seed, write_model(Path(folder, "model")), env=env, latest=5)
    except Exception:  # It counts as failed, and the other rounds are not lost.
        outcome = Round("unknown", "unknown", [traceback.format_exc()])
    if outcome.problems or seed % 50 == 0:
        note(seed, step, outcome)
    return outcome


def seconds_until_unready():
    """Of an engine that lives and says that it is healthy, from the first error that a client gets."""
    with tempfile.TemporaryDirectory() as folder:
        env = {**commands.scripted(), "STOKER_HOME": folder}
        with commands.Server(write_model(Path(folder, "model")), env=env) as server:
            server.engine.send_signal(BREAK)
            commands.eventually(lambda: server.chat().status == 503)
            first_error = time.monotonic()
            commands.eventually(lambda: server.status() == 503)
            seconds = time.monotonic() - first_error
            commands.eventually(lambda: server.chat().status == 200)
            return seconds


unready = [seconds_until_unready() for _ in range(TIMED_ROUNDS)]
with ThreadPoolExecutor(AT_ONCE) as pool:
    outcomes = list(pool.map(play, range(ROUNDS)))
note("Signalled:", Counter(outcome.victim for outcome in outcomes))
note("Broken:", sum(outcome.signal == BREAK.name for outcome in outcomes))
failed = sum(bool(outcome.problems) for outcome in outcomes)
each = ROUNDS // len(MOMENTS)
publish(
    "faults",
    f"Of {ROUNDS:,} rounds, {failed} ended in a hang, an orphan, a half-written file or a failed next start. "
    f"{each} each hit an install, a download, a conversion, and the loads and evictions of a server on demand; "
    "the rest hit a start or a server. "
    f"In {TIMED_ROUNDS} more, a broken engine was unready "
    f"{statistics.median(unready):.1f} s after a client's first error (at most {max(unready):.1f} s).",
)
