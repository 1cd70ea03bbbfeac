"""The bar of a download, and its figures."""

import re
import time

import pytest
from support.commands import scripted
from support.models import with_random_weights, write_model
from support.terminal import Terminal

from launcher.cli.progress import Progress
from launcher.report import Stage
from launcher.units import GIB, MIB

LONG_NAME = "an-owner-with-a-long-name/A-Model-3.1-Nemotron-70B-Instruct-abliterated-v2-GGUF"


def after(*samples, total=10 * GIB):
    """The progress of a stage that was shown at each of these seconds, with these bytes."""
    progress = Progress(Stage("download", "Downloading", total))
    for seconds, done in samples:
        progress.stage.started, progress.stage.done = time.monotonic() - seconds, done
        progress.describe()
    return progress


@pytest.mark.parametrize(
    ("samples", "said"),
    [
        ([(0, MIB), (100, 1001 * MIB)], "1001 MiB of 10.0 GiB, 10 MiB/s, 15 min left, 100 s"),
        ([(0, 0), (1, 5 * GIB), (101, 5 * GIB + 150 * MIB)], "1.5 MiB/s, 55 min left"),  # resumed
        ([(0, MIB), (10, GIB), (100, GIB)], "1.0 GiB of 10.0 GiB, 0 bytes/s, 100 s"),  # stalled
        ([(0, MIB), (10, GIB), (20, MIB)], "1 MiB of 10.0 GiB, 20 s"),  # begun again
        ([(0, MIB), (10, 10 * GIB)], "10.0 GiB of 10.0 GiB, 10 s"),
    ],
)
def test_the_rate_is_that_of_the_last_seconds(samples, said):
    assert said in after(*samples).describe()


def test_the_line_fits_every_width_and_gives_up_the_time_left_last():
    progress = after((0, MIB), (100, 1001 * MIB))
    lines = {width: "".join(progress.bar_line(width)) for width in range(4, 200)}
    assert [width for width, line in lines.items() if len(line) > width] == []
    assert [width for width, line in lines.items() if "15 min left" not in line] == list(range(4, 15))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "figures"), [(80, r"━╌+ .+ of 8 MiB, .+/s, \d+ s left"), (36, r"\d+%, .+/s, \d+ s left")]
)
def test_a_download_shows_in_two_lines_and_leaves_none_behind(hub, home, tmp_path, columns, figures):
    hub.repos[LONG_NAME] = with_random_weights(write_model(tmp_path / "tiny"), 8)
    hub.pause = 0.2
    with Terminal("pull", LONG_NAME, env=hub.env | scripted(), columns=columns) as terminal:
        terminal.wait_until(lambda: re.search(rf"Downloading [^\n]+…\n[^\n]*{figures}$", terminal.text))
        hub.pause = 0
        assert terminal.end() == 0
        assert not re.search("[…━╌]|/s, ", terminal.text)
