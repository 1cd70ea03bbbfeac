"""Finds the image files that a turn names, and reads them."""

import base64
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from launcher.errors import usage_error
from launcher.units import size
from launcher.workers.openai_api.images import FORMATS, MOST_BYTES

EXTENSION = re.compile(r"\.(?:png|jpe?g|webp|gif|bmp)\b(?![/-]|\.\w)", re.I)
PATH_START = re.compile(r"""(?:^|(?<=[\s"'`(\[<:=,]))\S""")
LONGEST_PATH = 1024
QUOTES = ("''", '""', "``")


@dataclass(frozen=True)
class NamedImages:
    text: str  # with each image's file name in place of its path
    files: list[Path]
    missing: list[str]  # words that are plainly paths of images, and lead to no file


def find_images(text: str) -> NamedImages:
    """A path may be quoted, escaped or a file:// URL, as terminals write a file that is dragged in."""
    pieces = []
    files = []
    missing = []
    position = 0
    for extension in EXTENSION.finditer(text):
        end = extension.end()
        found = next(_files_ending_at(text, max(position, end - LONGEST_PATH), end), None)
        if found is None:
            word = text[position:end].split()[-1].lstrip("\"'`(")
            if word.startswith(("/", "~/", "./", "../", "file://")):
                missing.append(word)
            continue
        start, file = found
        if start > position and text[start - 1] + text[end : end + 1] in QUOTES:
            start -= 1
            end += 1
        pieces += [text[position:start], file.name]
        files.append(file)
        position = end
    return NamedImages("".join(pieces) + text[position:], list(dict.fromkeys(files)), missing)


def data_url(file: Path) -> str:
    from PIL import Image

    fix = f"Name a file of one of these formats, of at most {size(MOST_BYTES)}: {', '.join(FORMATS)}."
    if file.stat().st_size > MOST_BYTES:
        raise usage_error(f"{file} has {size(file.stat().st_size)}.", fix)
    data = file.read_bytes()
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            kind = image.get_format_mimetype()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise usage_error(f"{file} is not an image that a model can read.", fix) from error
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _files_ending_at(text: str, earliest: int, end: int) -> Iterator[tuple[int, Path]]:
    """Yield the start and the file of each path that ends here, the longest first: a path may hold spaces."""
    for start in PATH_START.finditer(text, earliest, end):
        written = text[start.start() : end]
        if written.startswith("//"):  # the rest of a URL
            continue
        spellings = [written, written.replace("'\\''", "'"), re.sub(r"\\(.)", r"\1", written)]
        if written.startswith("file://"):
            spellings = [unquote(written.removeprefix("file://"))]
        for path in map(os.path.expanduser, spellings):
            if os.path.isfile(path):
                yield start.start(), Path(path)
