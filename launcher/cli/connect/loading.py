"""Has a running server load a model that a command names."""

import os
from collections.abc import Mapping
from typing import Any

from launcher.cli.options import OTHER_MODELS, Session
from launcher.credentials import refuse_credential_in
from launcher.server.control import load_model
from launcher.server.registry import ServerRecord


def load_on(server: ServerRecord, model: str, flags: Mapping[str, Any], session: Session) -> dict[str, Any]:
    refuse_credential_in(model)
    if not server.is_called(model):
        model = session.whole_name(model)
    paths = {name: absolute(flags[name]) for name in OTHER_MODELS if name in flags}
    return load_model(server, absolute(model), {**flags, **paths}, session.settings.home, session.reporter)


def absolute(text: str) -> str:
    """The server has another working directory."""
    path = os.path.expanduser(text)
    return os.path.abspath(path) if os.path.exists(path) or text.startswith(".") else text
