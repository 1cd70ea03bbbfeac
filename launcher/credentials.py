"""Keeps credentials out of everything that Stoker prints or logs."""

import logging
import os
import re

from launcher.errors import usage_error

SECRET_NAME = re.compile(r"_(TOKEN|KEY|KEY_ID|KEY_BASE64|SECRET|PASSWORD|CONNECTION_STRING)$", re.I)
LOGIN = re.compile(r"(?<=://)([^/\s]+|[^/\s:]+:(?!\d+/)[^\s@]+)@")  # An AWS key may hold a slash.
QUERY = re.compile(r"""(://[^\s?"'<>]+)\?[^\s"'<>)]+""")
SIGNED_QUERY = re.compile(r"://\S*[?&][\w-]*(sig|signature|token|key|credential)=", re.I)
SHORTEST_SECRET = 8  # A shorter value is likely to be part of ordinary text too.


def redact(text: str) -> str:
    """The text without the logins and queries of URLs, and without the values of secret variables."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value.strip()) >= SHORTEST_SECRET:
            text = text.replace(value.strip(), f"${name}")
    return QUERY.sub(r"\1", LOGIN.sub("", text))


def redact_record(record: logging.LogRecord) -> bool:
    """A filter for a library's logger. It changes only the records with a login or a signature in a URL."""
    message = record.getMessage()
    if LOGIN.search(message) or SIGNED_QUERY.search(message):
        record.msg = redact(message)
        record.args = ()
    return True


def has_login(value: str) -> bool:
    """Whether a URL in the text holds a login. A proxy or an endpoint may be written without its scheme."""
    return bool(LOGIN.search(value) or re.match(r"[^/\s:]+:[^/\s]+@", value))


def refuse_credential_in(model: str) -> None:
    """Refuse a model's URL with a password or a signature. It would be shown as the model's name."""
    login = LOGIN.search(model)
    is_login = login and (":" in login[0] or model.lower().startswith("http"))  # LM Studio writes NAME@TAG.
    if is_login or SIGNED_QUERY.search(model):
        message = "A model's address holds a user name, a password or a signature."
        raise usage_error(message, "Leave that out of the address, and set the store's own variables.")
