"""The servers that are running, for `ps`, `stop` and `chat`, and the last that ended, for `logs`."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import psutil
from pydantic import TypeAdapter, ValidationError

from launcher.errors import StokerError, usage_error
from launcher.files import digest, read_record, write_json
from launcher.model_names import best_matches
from launcher.process.probe import read
from launcher.workspace import Workspace

FORMAT = 1
ENDED_KEPT = 30
CONTROL_SUFFIX = ".control"
STOP_TIMEOUT = 60  # besides the drain: the slowest engine takes 25 s to stop


@dataclass(frozen=True)
class ServedModel:
    name: str
    state: str = "starting"
    backend: str | None = None
    engine_pid: int | None = None
    engine_log: str | None = None
    task: str | None = None
    earlier_logs: Sequence[str] = ()  # of the engines that it had before
    # From its card; None until it has a plan.
    context: int | None = None
    calls_tools: bool | None = None
    takes_images: bool | None = None
    digest: str | None = None


@dataclass(frozen=True)
class Ending:
    time: float  # for a server that was killed, when that was noticed
    how: Literal["stopped", "failed", "killed"]
    error: str | None = None


@dataclass(frozen=True)
class ServerRecord:
    pid: int
    birth: str  # its start time, which tells it from a later one with the same pid
    host: str
    url: str
    drain_timeout: float
    models: tuple[ServedModel, ...]
    log: str | None = None  # the launcher's own
    started: float = 0
    ended: Ending | None = None
    on_demand: bool = False

    @property
    def names(self) -> str:
        return "models on demand" if self.on_demand else ", ".join(model.name for model in self.models)

    @property
    def port(self) -> str:
        return self.url.rpartition(":")[2]

    def is_called(self, which: str | None) -> bool:
        """Whether this is its port, its pid, or the name of one of its models. None means any server."""
        return which in (None, self.port, str(self.pid)) or bool(self._matching(which))

    def models_called(self, which: str | None) -> tuple[ServedModel, ...]:
        """The models with this name, or all of them if none has it."""
        return self._matching(which) or self.models

    def _matching(self, which: str | None) -> tuple[ServedModel, ...]:
        names = best_matches(which, [model.name for model in self.models]) if which else []
        return tuple(model for model in self.models if model.name in names)

    def logs(self, which: str | None) -> list[str]:
        engines = (log for m in self.models_called(which) for log in (*m.earlier_logs, m.engine_log))
        return [log for log in (self.log, *engines) if log]

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)  # It checks its own identity again before each signal.
            if _birth(process) == self.birth and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if process := self.process():
                process.terminate()
                process.resume()
                for _ in range(int((self.drain_timeout + STOP_TIMEOUT) * 20)):
                    if not self.process():
                        return
                    psutil.wait_procs([process], 0.05)
                fix = f"Run `kill -9 {self.pid}`; its engine ends with it."
                raise StokerError("stalled", f"pid {self.pid} did not stop.", fix)


_RECORD = TypeAdapter(ServerRecord)


class Registration:
    """This process's record. It counts as a running server from the moment that it listens."""

    def __init__(self, server: ServerRecord, folder: Path) -> None:
        self._server = server
        self._path = folder / f"{server.host}-{server.pid}.json"
        self.control_file = self._path.with_suffix(CONTROL_SUFFIX)

    def listens_at(self, url: str) -> None:
        self._server = replace(self._server, url=url)
        _write(self._path, self._server)

    def update(self, models: Sequence[ServedModel]) -> None:
        changed = replace(self._server, models=tuple(models))
        if changed != self._server:
            _write(self._path, changed)
            self._server = changed

    def end(self, ending: Ending) -> None:
        _retire(self._path, replace(self._server, ended=ending))


@contextmanager
def registered(names: Sequence[str], log: Path, workspace: Workspace) -> Iterator[Registration]:
    settings = workspace.settings
    server = ServerRecord(
        os.getpid(),
        _birth(psutil.Process()),
        socket.gethostname(),
        f"http://{settings.host}:{settings.port}",
        settings.drain_timeout,
        log=str(log),
        models=tuple(map(ServedModel, names)),
        started=time.time(),
        on_demand=settings.on_demand,
    )
    registration = Registration(server, workspace.folder("servers"))
    failure = None
    running_servers(settings.home)  # Notices killed servers, here and below, so that endings stay in order.
    try:
        yield registration
    except Exception as error:
        failure = f"{error.message} [{error.cause}]" if isinstance(error, StokerError) else repr(error)
        raise
    finally:
        running_servers(settings.home)
        registration.end(Ending(time.time(), "failed" if failure else "stopped", failure))


def running_servers(home: Path) -> list[ServerRecord]:
    servers = []
    for path, server in _records(home / "servers"):
        if server.host != socket.gethostname():
            continue  # STOKER_HOME may be shared between machines.
        if server.process():
            servers.append(server)
        elif path.exists():  # It may have ended in order since its record was read.
            _retire(path, replace(server, ended=Ending(time.time(), "killed")))
    return servers


def ended_servers(home: Path) -> list[ServerRecord]:
    """The latest first."""
    ended = [(server.ended.time, server) for _, server in _records(home / "servers/ended") if server.ended]
    return [server for _, server in sorted(ended, key=lambda pair: -pair[0])]


def find_latest(home: Path, which: str | None) -> ServerRecord:
    """Find a server by name, port or pid: a running one, or else the last to end. None means any."""
    running = [server for server in running_servers(home) if server.is_called(which)]
    if running:
        return find_server(home, which) if which else max(running, key=lambda server: server.started)
    ended = ended_servers(home)
    for server in ended:
        if server.is_called(which):
            return server
    message = f"No server called {which} has run lately." if which else "No server has run lately."
    names = ", ".join(dict.fromkeys(server.names for server in (*running_servers(home), *ended)))
    fix = f"These have: {names}." if names else "`serve MODEL` starts one."
    raise StokerError("server-not-found", message, f"{fix} Other logs are in {home / 'logs'}.")


def as_it_is_now(home: Path, server: ServerRecord) -> ServerRecord:
    for records in (running_servers, ended_servers):
        for other in records(home):
            if (other.pid, other.birth) == (server.pid, server.birth):
                return other
    return server


def find_server(home: Path, which: str | None) -> ServerRecord:
    """Find a running server by name, port or pid. None means the only one."""
    servers = running_servers(home)
    matches = [server for server in servers if server.is_called(which)]
    exact = [server for server in matches if any(model.name == which for model in server.models)]
    matches = exact or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = ", ".join(f"{server.names} at {server.url}" for server in matches)
        raise usage_error(f"Several servers are running: {listed}.", "Name one by its port.")
    message = f"No running server is called {which}." if which else "No server is running."
    fix = "`serve ps` lists them, `serve MODEL --detach` starts one, and `serve logs` tells how one ended."
    raise StokerError("server-not-found", message, fix)


def control_file(home: Path, server: ServerRecord) -> Path:
    """It holds the port and key of the server's channel for commands: see control.py."""
    return home / "servers" / f"{server.host}-{server.pid}{CONTROL_SUFFIX}"


def _write(path: Path, server: ServerRecord) -> None:
    write_json(path, {"format": FORMAT, **asdict(server)})


def _retire(path: Path, server: ServerRecord) -> None:
    """Move a record among those of ended servers, and drop the oldest of those."""
    folder = path.with_name("ended")
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        _write(folder / f"{path.stem}-{digest(server.birth)}.json", server)
        for old in sorted(folder.glob("*.json"), key=os.path.getmtime)[:-ENDED_KEPT]:
            old.unlink()
    with suppress(OSError):
        path.with_suffix(CONTROL_SUFFIX).unlink(missing_ok=True)
        path.unlink()


def _records(folder: Path) -> list[tuple[Path, ServerRecord]]:
    found = []
    for path in sorted(folder.glob("*.json")):
        record = read_record(path, FORMAT) or {}
        with suppress(ValidationError):
            # Format 1 began without `models`, and had one model's fields at the top.
            found.append((path, _RECORD.validate_python({"models": [record], **record})))
    return found


def _birth(process: psutil.Process) -> str:
    # On Linux, ticks since boot: psutil's start time moves when the clock is set.
    if stat := read(Path(f"/proc/{process.pid}/stat")):
        return f"{read(Path('/proc/sys/kernel/random/boot_id'))}:{stat.rpartition(')')[2].split()[19]}"
    return str(process.create_time())
