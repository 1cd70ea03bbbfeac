"""Stoker from Python. The keywords are the keys of the settings, which docs/reference.md lists."""

import json
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal

from launcher.causes import ExitCode
from launcher.errors import StokerError, during
from launcher.flags import options as as_flags

if TYPE_CHECKING:
    from launcher.config import Settings

StrPath = str | PathLike[str]
ENGINE_STOP_SECONDS = 30

logger = logging.getLogger("stoker")


@dataclass(frozen=True)
class Plan:
    """The fields of `serve plan --json`. Sizes are in bytes."""

    backend: str
    device: str
    devices: int
    dtype: str
    quantization: str | None
    context: int
    command: Sequence[str]
    fallbacks: Sequence[str]
    model: Mapping[str, Any]
    memory: Mapping[str, int]
    changes: Sequence[Mapping[str, Any]]
    rejected: Sequence[Mapping[str, Any]]
    _document: Mapping[str, Any] = field(repr=False)
    concurrency: int = 8
    cache_tokens: int = 0
    data_parallel: int = 1
    speed: Mapping[str, float] | None = None
    speculation: Mapping[str, Any] | None = None
    task: str = "generate"
    name: str = ""
    prefer: str = "quality"
    first_answer: Mapping[str, int] | None = None

    def to_json(self) -> dict[str, Any]:
        return dict(self._document)


@dataclass(frozen=True)
class Server:
    url: str  # without a path: OpenAI clients want f"{url}/v1"
    name: str
    pid: int
    engine_pid: int | None
    plan: Plan | None  # None for an attached engine
    sanity: Literal["ok", "doubtful"] = "ok"
    models: Sequence["Server"] = ()  # one for each model, in order; the fields above are the first one's


def plan(model: StrPath, **options: Any) -> Plan:
    """What `serve` would do. Raises StokerError if it would refuse."""
    from launcher.config import load_settings
    from launcher.config.model_list import listed_models
    from launcher.facts.gather import gather_facts
    from launcher.planning.planner import make_plan

    with during("plan"):
        (listed,) = listed_models([fspath(model)], load_settings(options))
        return _as_plan(make_plan(gather_facts(listed.model, listed.settings, to_run=False)).to_json())


@contextmanager
def serve(model: StrPath | Sequence[StrPath], **options: Any) -> Iterator[Server]:
    """A server that has already answered, on a free port unless `port` is given. A list shares it.

    It is a process of its own, so this works inside a running event loop. It ends with the block, or with
    this interpreter. Its messages go to the "stoker" logger. Raises StokerError if it cannot start.
    """
    from launcher.config import load_settings
    from launcher.process.kept import KeptProcess, child_environment, python_module
    from launcher.report import Reporter
    from launcher.workspace import Workspace

    settings = load_settings({"port": 0, **options})
    # As flags where possible, so that a refusal can suggest leaving one out.
    flags = {name: value for name, value in settings.flags().items() if value}
    models = [fspath(each) for each in ([model] if isinstance(model, str | PathLike) else model)]
    answers: list[dict[str, Any]] = []

    def on_line(line: str) -> None:
        if line.startswith('{"ok"'):
            answers.append(json.loads(line))
        else:
            logger.info(line)

    with KeptProcess(
        [*python_module("launcher"), "run", *models, "--json", *as_flags(**flags)],
        {**child_environment(), **_as_variables(settings, {"port", *options} - flags.keys())},
        log=Workspace(settings, Reporter()).new_log("server"),
        on_line=on_line,
        stop_signal=signal.SIGTERM,
        stop_seconds=settings.drain_timeout + ENGINE_STOP_SECONDS,
    ) as process:
        code = None
        while code is None and not (answers and answers[0]["ok"]):
            code = process.wait(0.05)
        if code is not None:
            raise _as_error(answers[0] if answers else {}, code, str(process.log))
        ready = answers[0]
        servers = tuple(_as_server({**ready, **each}) for each in ready["models"])
        yield replace(servers[0], models=servers)


def _as_server(ready: Mapping[str, Any]) -> Server:
    made = ready["plan"] and _as_plan(ready["plan"])
    return Server(ready["url"], ready["name"], ready["pid"], ready["engine_pid"], made, ready["sanity"])


def _as_plan(document: Mapping[str, Any]) -> Plan:
    return Plan(
        **{key: document[key] for key in Plan.__dataclass_fields__ if key in document}, _document=document
    )


def _as_error(document: Mapping[str, Any], code: int, log: str) -> StokerError:
    unexplained = {
        "cause": "engine-failed",
        "message": f"The server ended with code {code}.",
        "fix": f"See {log}.",
        "phase": "start",
    }
    details = {key: value for key, value in document.items() if key not in ("ok", "error")}
    exit_code = ExitCode(code) if code in list(ExitCode) else ExitCode.ENGINE_FAILED
    return StokerError(**document.get("error", unexplained), exit_code=exit_code, details=details)


def _as_variables(settings: "Settings", names: set[str]) -> dict[str, str]:
    """Variables, so that the key stays out of the process list."""
    values = settings.model_dump(mode="json", exclude_none=True, include=names - {"api_key"})
    lists = values.keys() & {"devices", "allow_origin", "allow_host", "trusted_publishers"}
    values |= {key: ",".join(map(str, values[key])) for key in lists}
    if settings.api_key:
        values["api_key"] = settings.api_key.get_secret_value()
    return {
        f"STOKER_{key.upper()}": value if isinstance(value, str) else json.dumps(value)
        for key, value in values.items()
    }
