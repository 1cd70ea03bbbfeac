"""serve version"""

import json
from typing import Annotated

import typer

from launcher.cli.output import show


def version(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show the version."""
    from importlib import metadata

    number = metadata.version("stoker")
    show(json.dumps({"ok": True, "version": number}) if as_json else f"stoker {number}")
