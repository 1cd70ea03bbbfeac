"""Checks the variables that name a proxy, before a library reads them."""

import os

from launcher.errors import StokerError

VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
SCHEMES = ("http", "https", "socks5", "socks5h")


def normalize_proxies() -> None:
    """Rewrite socks:// as socks5://, and refuse a kind of proxy that the libraries do not know."""
    for variable, value in list(os.environ.items()):
        scheme, has_scheme, rest = value.partition("://")
        if variable.lower() not in VARIABLES or not has_scheme:
            continue
        if scheme.lower() == "socks":  # GNOME and several proxy programs write it so.
            os.environ[variable] = f"socks5://{rest}"
        elif scheme.lower() not in SCHEMES:
            fix = f"Unset {variable}, or give it an http://, https:// or socks5:// proxy."
            raise StokerError("hub-unreachable", f"{variable} names an unsupported kind of proxy.", fix)
