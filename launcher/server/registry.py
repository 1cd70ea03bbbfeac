"""The servers that are running, for `ps`, `stop`, `logs` and `chat`."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from launcher.errors import StokerError, usage_error
from launcher.files import read_record, write_json
from launcher.process.probe import read
from launcher.workspace import Workspace, in_use

FORMAT = 1
LOG_VARIABLE = "STOKER_DETACHED_LOG"
STOP_TIMEOUT = 60  # besides the drain: the slowest engine takes 25 s to stop


@dataclass(frozen=True)
class ServedModel:
    name: str
    state: str = "starting"
    backend: str | None = None
    engine_pid: int | None = None
    engine_log: str | None = None
    task: str | None = None

    @property
    def known_as(self) -> tuple[str, ...]:
        return self.name, self.name.rpartition("/")[2]


@dataclass(frozen=True)
class Server:
    """Its name, state and engine are those of its first model."""

    pid: int
    birth: str  # its start time, which tells it from a later one with the same pid
    host: str
    name: str
    url: str
    drain_timeout: float
    state: str = "starting"
    backend: str | None = None
    engine_pid: int | None = None
    engine_log: str | None = None
    log: str | None = None  # the launcher's own, if it is detached
    models: tuple[ServedModel, ...] = ()

    @property
    def known_as(self) -> tuple[str, ...]:
        names = (name for model in self.models for name in model.known_as)
        return *names, self.url.rpartition(":")[2], str(self.pid)

    def models_called(self, which: str | None) -> tuple[ServedModel, ...]:
        """All of them, unless the word is one's name."""
        return tuple(model for model in self.models if which in model.known_as) or self.models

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


class Registration:
    def __init__(self, path: Path, server: Server) -> None:
        self._path, self._server = path, server

    def update(self, models: Sequence[ServedModel]) -> None:
        record = asdict(replace(self._server, models=tuple(models)))
        write_json(self._path, {"format": FORMAT, **record, **asdict(models[0])})


@contextmanager
def registered(names: Sequence[str], url: str, workspace: Workspace) -> Iterator[Registration]:
    host, pid, log = socket.gethostname(), os.getpid(), os.environ.get(LOG_VARIABLE)
    path = workspace.folder("servers") / f"{host}-{pid}.json"
    server = Server(
        pid, _birth(psutil.Process()), host, names[0], url, workspace.settings.drain_timeout, log=log
    )
    registration = Registration(path, server)
    try:
        registration.update(list(map(ServedModel, names)))
        with in_use(Path(log)) if log else nullcontext():
            yield registration
    finally:
        path.unlink(missing_ok=True)


def running_servers(home: Path) -> list[Server]:
    servers = []
    for path in sorted(home.glob("servers/*.json")):
        record = read_record(path, FORMAT) or {}
        with suppress(TypeError, AttributeError, OSError):
            # An older record has no list, and describes its one model itself.
            models = (
                ServedModel(**_fields_of(ServedModel, each)) for each in record.get("models") or [record]
            )
            server = Server(**_fields_of(Server, {**record, "models": tuple(models)}))
            if server.host != socket.gethostname():
                continue  # STOKER_HOME may be shared between machines.
            if server.process():
                servers.append(server)
            else:
                path.unlink()
    return servers


def find_server(home: Path, which: str | None) -> Server:
    """By name, port or pid; or the only one."""
    servers = running_servers(home)
    matches = [server for server in servers if which is None or which in server.known_as]
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = ", ".join(f"{server.name} at {server.url}" for server in matches)
        raise usage_error(f"Several servers are running: {listed}.", "Name one by its port.")
    message = f"No running server is called {which}." if which else "No server is running."
    fix = f"`serve ps` lists them, and `serve MODEL --detach` starts one. Old logs are in {home / 'logs'}."
    raise StokerError("server-not-found", message, fix)


def _fields_of(kind: type[Server | ServedModel], record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key in kind.__dataclass_fields__}


def _birth(process: psutil.Process) -> str:
    # On Linux, ticks since boot: psutil's start time moves when the clock is set.
    if stat := read(Path(f"/proc/{process.pid}/stat")):
        return f"{read(Path('/proc/sys/kernel/random/boot_id'))}:{stat.rpartition(')')[2].split()[19]}"
    return str(process.create_time())
