"""The user's pip settings, which uv ignores, as the variables that uv reads."""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path

from launcher.files import decode

# Variables, not arguments: an index's address may hold a password.
UV_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
    "client-cert": ("SSL_CLIENT_CERT", " "),
    "proxy": ("ALL_PROXY", " "),
}


def pip_settings() -> dict[str, str]:
    settings: dict[str, str] = {}
    for path in _config_files():
        parser = configparser.RawConfigParser()
        with suppress(OSError, UnicodeError, configparser.Error):
            parser.read_string(decode(path.read_bytes()))
        for section in filter(parser.has_section, ("global", "install")):
            settings |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    variables = {name: value for name, value in os.environ.items() if name.startswith("PIP_") and value}
    return settings | {name[4:].lower().replace("_", "-"): value for name, value in variables.items()}


def uv_variables(settings: dict[str, str]) -> dict[str, str]:
    """A UV_* variable that the user has set wins."""
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}  # pip's way: the best version on any index
    for key, (name, separator) in UV_VARIABLES.items():
        if values := settings.get(key, "").split():
            if key == "find-links":  # pip passes over a folder that is not there; uv stops.
                paths = [v if "://" in v else os.path.abspath(os.path.expanduser(v)) for v in values]
                values = [path for path in paths if "://" in path or os.path.exists(path)]
            variables[name] = separator.join(values)
    users_own = {name for name in os.environ if name.startswith("UV_")}
    return {name: value for name, value in variables.items() if value and name not in users_own}


def uses_no_index(settings: dict[str, str]) -> bool:
    return settings.get("no-index", "").lower() in ("1", "true", "yes", "on")


def _config_files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    home = Path(os.path.expanduser("~"))
    folders = [
        *(Path(folder, "pip") for folder in os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")),
        Path("/etc"),
        home / ".pip",
        home / "Library/Application Support/pip",
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip"),
        Path(sys.prefix),
    ]
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])
