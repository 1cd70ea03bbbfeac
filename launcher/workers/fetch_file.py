"""Downloads SOURCE_URL to a file, and reports its SHA-256. A variable, since the URL may hold a password."""

import hashlib
import os
from urllib.request import urlopen

from .messages import send


def main(arguments: list[str]) -> None:
    checksum = hashlib.sha256()
    with urlopen(os.environ["SOURCE_URL"], timeout=60) as reply, open(arguments[0], "wb") as file:
        while chunk := reply.read(256 * 1024):
            checksum.update(chunk)
            send(advance=file.write(chunk))
    send(result=checksum.hexdigest())
