"""The parts of a model's name or address that several stores read in the same way."""

import re
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from launcher.config import FORMS
from launcher.credentials import redact
from launcher.errors import StokerError, usage_error
from launcher.files import digest
from launcher.models.origin import RemoteFile

REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.A)
PIN = re.compile(r"(?P<branch>.+)@[0-9a-f]{12}")
DOCUMENTATION = re.compile(r"(.*/)?\..*|.*\.(md|pdf|png|jpe?g|gif|svg|webp|mp4)", re.I)


def with_scheme(url: str) -> str:
    return url if "://" in url else f"https://{url}"


def split_url(text: str) -> SplitResult:
    try:
        return urlsplit(with_scheme(text.strip()))
    except ValueError as error:
        raise StokerError("model-not-found", f"{redact(text)} is not a valid URL.", FORMS) from error


def one_revision(given: str | None, quoted: str | None) -> str | None:
    """The revision that --revision gives, or the one that is quoted in a page's address."""
    in_url = quoted and unquote(quoted)
    if given and in_url and given != in_url:
        raise usage_error(f"The URL names revision {in_url}, and --revision names {given}.", "Give one.")
    return given or in_url


def branch_of(revision: str) -> str:
    """The branch of a revision that `pin` made. Any other revision is returned as it is."""
    pinned = PIN.fullmatch(revision)
    return pinned["branch"] if pinned else revision


def pin(name: str, asked: str, files: Mapping[str, RemoteFile]) -> str:
    """A revision for a store that names none: the branch, and a digest of all files but the documentation.

    If `asked` is such a revision already, the files must still be the same.
    """
    checksums = {path: file.checksum for path, file in files.items() if not DOCUMENTATION.fullmatch(path)}
    current = f"{branch_of(asked)}@{digest(checksums)}"
    if PIN.fullmatch(asked) and asked != current:
        message = f"The files of {name} have changed since revision {asked}."
        raise StokerError(
            "model-not-found", message, f"Give --revision {current} to serve them as they are now."
        )
    return current
