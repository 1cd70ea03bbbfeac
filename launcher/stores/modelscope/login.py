"""ModelScope's token: from its variable, or else from the cookies that `modelscope login` saved."""

import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.stores.model_store import AccessToken

TOKEN = AccessToken.held_by("MODELSCOPE_API_TOKEN")
COOKIE = "m_session_id"


def find_token() -> str:
    """The token, or "". As for ModelScope's own client, an empty variable turns the saved login off."""
    token = TOKEN.read()
    if token or TOKEN.variables[0] in os.environ:
        return token
    return _saved_token()


def _saved_token() -> str:
    home = Path(os.path.expanduser(os.environ.get("MODELSCOPE_HOME") or "~/.modelscope"))
    # A damaged pickle can raise almost anything. Public models need no token.
    with suppress(Exception), open(home / "credentials" / "cookies", "rb") as file:
        jar = _AttributesOnly(file).load()
        for paths in jar._cookies.values():
            for cookie in filter(None, (cookies.get(COOKIE) for cookies in paths.values())):
                if cookie.expires is None or cookie.expires > time.time():
                    return str(cookie.value)
    return ""


class _Attributes:
    """Takes the place of every class and function in a pickle."""

    def __init__(self, *arguments: object) -> None:
        pass


class _AttributesOnly(pickle.Unpickler):
    """Reads the attributes of pickled objects, and runs none of the code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        return _Attributes
