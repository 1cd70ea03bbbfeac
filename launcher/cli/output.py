"""Messages for people and log collectors on stderr, and results on stdout."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, TextIO

from launcher.cli.progress import Progress
from launcher.errors import StokerError
from launcher.report import Reporter, Stage

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

    from launcher.process.logs import LogWriter

CONTROL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HEARTBEAT_SECONDS = 10
LABEL_WIDTH = 9
NARROW_TERMINAL = 60  # columns; below it, live lines have no room for the labels' indent


def write(stream: TextIO, text: str) -> None:
    with suppress(OSError, ValueError):  # A closed terminal or pipe must not stop a clean shutdown.
        stream.write(CONTROL_CODES.sub("", text) + "\n")
        stream.flush()


def show(text: str = "") -> None:
    write(sys.stdout, text)


def show_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        show(indent + "  ".join(cells).rstrip())


def labelled(label: str, text: str) -> str:
    return label.ljust(LABEL_WIDTH) + text.replace("\n", "\n" + " " * LABEL_WIDTH)


def rejection_lines(rejected: Sequence[dict[str, Any]]) -> list[str]:
    """A line for each engine, which names it. Engines for other kinds of device share the last line."""
    others = [engine["backend"] for engine in rejected if engine["for_other_devices"]]
    reasons = [(engine["backend"], engine["why"]) for engine in rejected if not engine["for_other_devices"]]
    lines = [why if name in why else f"{name}: {why}" for name, why in reasons]
    return [*lines, f"For other kinds of device: {', '.join(others)}."] if others else lines


class PlainReporter(Reporter):
    """One line for each event, and a heartbeat during a slow stage."""

    def __init__(self, verbose: bool = False) -> None:
        super().__init__()
        self.log: LogWriter | None = None  # gets a copy of every line
        self.verbose = verbose
        self._ended: dict[int, threading.Event] = {}

    def fact(self, label: str, text: str) -> None:
        self.say(label, text)

    def warn(self, text: str) -> None:
        self.say("Warning", text)

    def engine_output(self, line: str) -> None:
        if self.verbose:
            self.say("|", line)

    def error(self, error: StokerError) -> None:
        self.say("Error", f"{error.message} [{error.cause}]")
        for line in error.details.get("evidence", ()):
            self.say("", f"| {line}")
        rejected = [other for other in error.details.get("rejected", ()) if other["why"] not in error.message]
        for line in rejection_lines(rejected):
            self.say("", line)
        self.say("Fix", error.fix)
        for command in error.commands[1:]:
            self.say("Or", command)
        if log := error.details.get("log"):
            self.say("Log", log)

    def describe_stages(self) -> str:
        return "; ".join(f"{stage.title}: {Progress(stage).describe()}" for stage in list(self.stages))

    def stage_started(self, stage: Stage) -> None:
        self.say("...", stage.title)
        self._ended[id(stage)] = ended = threading.Event()
        threading.Thread(target=self._heartbeat, args=(stage, ended), daemon=True).start()

    def stage_ended(self, stage: Stage, succeeded: bool) -> None:
        self._ended.pop(id(stage)).set()

    def say(self, label: str, text: str) -> None:
        self._write(labelled(label, text))

    def _write(self, text: str) -> None:
        self._keep(text)
        if not (self.log and self.log.is_stderr):
            write(sys.stderr, text)

    def _keep(self, text: str) -> None:
        if self.log:
            self.log.write(f"{CONTROL_CODES.sub('', text)}\n".encode(errors="backslashreplace"))

    def _heartbeat(self, stage: Stage, ended: threading.Event) -> None:
        progress = Progress(stage)
        while not ended.wait(HEARTBEAT_SECONDS):
            self.say("...", f"{stage.title}: {progress.describe()}")


class JsonReporter(PlainReporter):
    """One JSON object for each event, requests included."""

    def say(self, label: str, text: str) -> None:
        event = {"...": "stage", "|": "engine"}.get(label, label.lower())
        self._emit("warning" if label == "Warning" else "info", event, message=CONTROL_CODES.sub("", text))

    def error(self, error: StokerError) -> None:
        self._emit("error", "error", **error.to_json()["error"], **error.details)

    def request(self, id: str, route: str, status: int, seconds: float, key_name: str) -> None:
        named = {"key": key_name} if key_name else {}
        self._emit("info", "request", id=id, route=route, status=status, seconds=round(seconds, 4), **named)

    def _emit(self, level: str, event: str, **fields: Any) -> None:
        time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self._write(json.dumps({"time": time, "level": level, "event": event, **fields}))


class TerminalReporter(PlainReporter):
    """Colour, and live lines for each running stage."""

    STYLES = (("Error", "bold red"), ("Warning", "yellow"), ("Ready", "bold green"), ("Fix", "bold"))

    def __init__(self, verbose: bool) -> None:
        from rich.console import Console

        super().__init__(verbose)
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._changing_live = threading.Lock()
        self._shown: dict[int, Progress] = {}

    def say(self, label: str, text: str) -> None:
        from rich.text import Text

        self._keep(labelled(label, text))
        line = Text(CONTROL_CODES.sub("", labelled(label, text)))
        line.stylize(dict(self.STYLES).get(label, "dim"), 0, LABEL_WIDTH)
        with suppress(OSError):
            self._console.print(line)

    def stage_started(self, stage: Stage) -> None:
        from rich.live import Live

        self._shown[id(stage)] = Progress(stage)
        with self._changing_live, suppress(OSError):
            if self._live is None:
                self._live = Live(
                    console=self._console, get_renderable=self._render, transient=True, redirect_stdout=False
                )
                self._live.start()

    def stage_ended(self, stage: Stage, succeeded: bool) -> None:
        del self._shown[id(stage)]
        with self._changing_live, suppress(OSError):
            if self._live and not self.stages:
                live, self._live = self._live, None
                live.stop()
        if succeeded:
            self.say("Done", f"{stage.title} ({stage.elapsed:.1f} s)")

    def _render(self) -> Any:
        from rich.console import Group

        return Group(*(line for progress in list(self._shown.values()) for line in self._lines(progress)))

    def _lines(self, progress: Progress) -> list["Text"]:
        """No line may wrap: the next refresh would not erase all of it."""
        from rich.text import Text

        stage = progress.stage
        width = self._console.width - 1
        indent = LABEL_WIDTH if width >= NARROW_TERMINAL else 2
        spinner = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"[int(stage.elapsed * 4) % 10]
        title = Text.assemble((spinner.ljust(indent), "cyan"), _on_one_line(stage.title))
        if stage.total:
            bar, figures = progress.bar_line(width - indent)
            lines = [title, Text.assemble(" " * indent, (bar, "cyan"), (figures, "dim"))]
            if stage.detail:
                lines.append(Text(" " * indent + _on_one_line(stage.detail), "dim"))
        else:
            lines = [title.append(f" {_on_one_line(progress.describe())}", "dim")]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines


def _on_one_line(text: str) -> str:
    return " ".join(CONTROL_CODES.sub("", text).split())


def show_logged_warnings(reporter: Reporter) -> None:
    """Reading the facts has no reporter, so it logs what it waits for."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reporter.warn(record.getMessage())

    logging.getLogger("stoker").handlers = [Handler(logging.WARNING)]


def make_reporter(log_format: str, verbose: bool = False) -> PlainReporter:
    if log_format == "json":
        return JsonReporter(verbose)
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return TerminalReporter(verbose) if is_terminal else PlainReporter(verbose)
