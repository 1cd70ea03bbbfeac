"""Reading files as people save them, and writing files whole or not at all."""

import codecs
import hashlib
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.errors import usage_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, and drop the byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def read_user_text(path: Path, what: str) -> str:
    try:
        return re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise usage_error(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise usage_error(f"The {what} {path} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_toml(path: Path, what: str) -> dict[str, Any]:
    try:
        table: dict[str, Any] = _normalise_keys(tomllib.loads(read_user_text(path, what)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fix = 'Write one `key = value` on each line, with text in "quotes".'
        raise usage_error(f"The {what} {path} is not valid TOML: {error}.", fix) from error
    return table


def require_format(stated: object, supported: int, path: Path) -> None:
    """Check the `format` key of a file that a user wrote. The number may be in quotes."""
    version = str(stated).strip()
    if version.isdecimal() and int(version) > supported:
        raise usage_error(f"{path} has format {version}; this Stoker reads {supported}.", "Upgrade Stoker.")
    if version != str(supported) and stated != supported:
        raise usage_error(f"{path} has {stated!r} as its format.", f"Write `format = {supported}`.")


def _normalise_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_normalise_keys(item) for item in value]
    if isinstance(value, dict):
        return {key.lower().replace("-", "_"): _normalise_keys(item) for key, item in value.items()}
    return value


def read_record(path: Path, version: int) -> dict[str, Any] | None:
    """One of our own JSON records; None if it is missing, damaged or of another format version."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("format") == version else None


def write_record(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    """Write a record for `read_record`, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": version, **fields})


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    """Write the whole file, or leave it as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON values, for naming a folder."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def file_stamp(path: Path) -> tuple[object, ...]:
    """A value that changes when the file does, or appears or disappears."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def slug(text: str) -> str:
    """A name that is safe in any path, command line or engine config."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[-60:].strip("-._") or "model"


def absolute_path(path: str | Path) -> Path:
    """Expand `~`, and follow no link: a virtual environment's python is a link to another environment's."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.exists(folder))


def free_space(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def folder_size(folder: Path) -> int:
    """Bytes in the folder itself. What its links point at is not counted, nor the holes in a sparse file."""
    files = (os.lstat(Path(root, name)) for root, _, names in os.walk(folder) for name in names)
    return sum(min(file.st_size, 512 * file.st_blocks) for file in files)
