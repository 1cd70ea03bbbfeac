"""Finds or starts a server for the commands that are its clients: `serve chat` and `serve launch`."""

from typing import Annotated

import typer

from launcher.config import Tag, tagged

NOT_FOR_A_CLIENT = ("nodes", "profile")
CLIENT_SETTINGS = (
    *(name for name in tagged(Tag.PLANNING) if name not in NOT_FOR_A_CLIENT),
    "api_key_file",
    "stall_timeout",
    "start_timeout",
)

ModelOrServer = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A model, or a server's port, pid or URL. Default: the model that is running.",
        show_default=False,
    ),
]
OneOfSeveral = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="One of a running server's several models.")
]
