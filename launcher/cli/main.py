"""The entry point: picks the command, and turns every failure into a message and an exit code."""

import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from launcher.causes import ExitCode
from launcher.cli import engine_flags
from launcher.cli.command_words import with_command
from launcher.cli.commands import (
    cache,
    chat,
    doctor,
    explain,
    install,
    k8s,
    launch,
    list_models,
    load,
    locks,
    plan,
    prepare,
    remove,
    run,
    servers,
    service,
    tune,
    version,
)
from launcher.cli.init import act_as_init
from launcher.cli.options import Invocation
from launcher.cli.output import show
from launcher.cli.signals import interrupt_on_stop_signals
from launcher.config import LAUNCHD_VARIABLE
from launcher.errors import StokerError, during, usage_error

TERMINATION_LOG = Path("/dev/termination-log")  # `kubectl describe` shows it
WITH_A_MODEL = ("run", "plan", "tune", "prepare", "pull", "k8s", "service", "chat", "launch", "load")
COMMANDS = {
    "run": run.run,
    "plan": plan.plan,
    "tune": tune.tune,
    "prepare": prepare.prepare,
    "pull": prepare.prepare,
    "list": list_models.list_models,
    "rm": remove.remove,
    "install": install.install,
    "k8s": k8s.k8s,
    "service": service.service,
    "load": load.load,
    "unload": load.unload,
    "ps": servers.ps,
    "logs": servers.logs,
    "stop": servers.stop,
    "chat": chat.chat,
    "launch": launch.launch,
    "doctor": doctor.doctor,
    "explain": explain.explain,
    "locks": locks.locks,
    "guard": locks.guard,
    "cache": cache.cache,
    "profiles": doctor.profiles,
    "version": version.version,
}


def _show_version(wanted: bool) -> None:
    if wanted:
        version.version()
        raise typer.Exit


def _overview(
    wants_version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """[bold]serve MODEL[/bold] picks an engine that can run the model on this machine, and starts it.

    Try: serve HuggingFaceTB/SmolLM2-135M-Instruct

    For its options: serve run --help
    """


def _app_with(commands: Iterable[str]) -> typer.Typer:
    made = typer.Typer(
        pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]}
    )
    made.callback()(_overview)
    for name in commands:
        made.command(name, help="The same as prepare." if name == "pull" else None)(COMMANDS[name])
    return made


app = _app_with(COMMANDS)


def main() -> None:
    if os.getpid() == 1:
        act_as_init()
    interrupt_on_stop_signals()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: Sequence[str]) -> int:
    dashes = arguments.index("--") if "--" in arguments else len(arguments)
    ours = list(arguments[:dashes]) or ["--help"]
    invocation = Invocation(arguments, arguments[dashes + 1 :], "--json" in ours)
    try:
        with during("plan"):
            ours = with_command(ours, COMMANDS)
            # typer builds every command's options before it runs one, so it is given only that one.
            needed = _app_with(ours[:1]) if ours[0] in COMMANDS else app
            result = needed(ours, standalone_mode=False, obj=invocation, prog_name=_program_name())
    except typer.TyperException as error:
        return _fail(_wrong_usage(error, ours), invocation)
    except StokerError as error:
        return _fail(error, invocation)
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    return result if isinstance(result, int) else 0


def _wrong_usage(error: typer.TyperException, arguments: list[str]) -> StokerError:
    command = arguments[0] if arguments[0] in COMMANDS else "run"
    unknown = getattr(error, "option_name", "") if command in WITH_A_MODEL else ""
    plain = usage_error(error.format_message(), f"See `serve {command} --help`.")
    return engine_flags.hint(unknown, arguments) or plain


def _program_name() -> str:
    """Shell completion asks under the name that it was installed for."""
    return "stoker" if "_STOKER_COMPLETE" in os.environ or Path(sys.argv[0]).name == "stoker" else "serve"


def _fail(error: StokerError, invocation: Invocation) -> int:
    invocation.reporter.error(error)
    if invocation.wants_json and not invocation.has_answered:
        show(json.dumps(error.to_json()))
    if TERMINATION_LOG.is_file():
        with suppress(OSError):
            TERMINATION_LOG.write_text(
                f"{error.cause}: {error.message[:2500]}\nFix: {error.fix[:1000]}\n", "utf-8"
            )
    if error.exit_code == ExitCode.USAGE and os.environ.get(LAUNCHD_VARIABLE):
        return 0  # launchd tells no other code apart, and would repeat a wrong command for ever.
    return error.exit_code
