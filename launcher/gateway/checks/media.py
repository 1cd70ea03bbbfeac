"""Looks through a request for what is costly or dangerous to read: long text, URLs and large images."""

import base64
import io
import struct
import sys
import warnings
from typing import Any

from launcher.backend.api import HttpError
from launcher.backend.api.http_error import context_full, too_long
from launcher.backend.api.request import CHARACTERS_PER_TOKEN
from launcher.gateway.limits import MOST_IMAGES, MOST_PIXELS_IN_ALL, most_characters
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.images import FORMATS, MOST_PIXELS

# Engines differ in what they call a part's address, and some ignore the part's type.
ADDRESS_KEYS = ("url", "image", "video", "audio", "image_data")
INLINE_KEYS = ("data", "file_data", "image_embeds", "audio_embeds")
FIELDS_WITH_MEDIA = ("messages", "prompt", "input", "content", "image_url", "image_data")
NOT_MEDIA = ("tool_calls", "tools", "annotations", "metadata", "provider_specific_fields")  # no engine's keys
CHARACTERS_FOR_EACH_VALUE = 4  # so that many empty values count too
PNG_START = b"\x89PNG\r\n\x1a\n"
MOST_READS = 4096  # of an image's header. A camera's file takes about a hundred.


def check_content(body: dict[str, Any], upstream: Upstream, may_fetch: bool) -> int:
    """Returns the number of media parts."""
    scan = _Scan(upstream, may_fetch)
    for name, value in body.items():
        is_batch = name in ("prompt", "input") and isinstance(value, list) and not _is_tokens(value)
        for item in value if is_batch else [value]:
            scan.characters = 0
            scan.visit(name, item, may_be_media=name in FIELDS_WITH_MEDIA)
    return scan.parts


def too_many_images() -> HttpError:
    return too_long(f"a request may hold {MOST_IMAGES} images.", "messages")


def _is_tokens(value: list[Any]) -> bool:
    return bool(value) and type(value[0]) is int


class _Scan:
    def __init__(self, upstream: Upstream, may_fetch: bool) -> None:
        self._context, self._most, self._may_fetch = upstream.context, most_characters(upstream), may_fetch
        self.characters = self.parts = self._pixels = 0

    def visit(self, key: str, value: Any, may_be_media: bool) -> None:
        if isinstance(value, dict):
            for name, child in value.items():
                self._count(len(name))
                self.visit(name, child, may_be_media and name not in NOT_MEDIA)
        elif isinstance(value, list):
            self._count(CHARACTERS_FOR_EACH_VALUE * len(value))
            if not _is_tokens(value) or set(map(type, value)) != {int}:
                for child in value:
                    self.visit(key, child, may_be_media)
        elif isinstance(value, str):
            if may_be_media and (key in ADDRESS_KEYS or key in INLINE_KEYS or key.endswith("_url")):
                self._check_media(key, value)
            else:
                self._count(len(value))

    def _count(self, characters: int) -> None:
        self.characters += characters
        if self.characters > self._most:
            if self._context:
                raise context_full(self.characters // CHARACTERS_PER_TOKEN, self._context, is_estimate=True)
            raise too_long(f"the request has over {self._most} characters of text.")

    def _check_media(self, key: str, value: str) -> None:
        self.parts += 1
        if self.parts > MOST_IMAGES:
            raise too_many_images()
        if value.startswith("data:"):
            kind, _, data = value.partition(",")
            self._check_pixels(data, is_image=kind.startswith("data:image/"))
        elif key in INLINE_KEYS and ":" not in value:
            self._check_pixels(value, is_image=False)
        elif not self._may_fetch:  # Most engines fetch what a client names, inside the operator's network.
            message = "Send media as a data: URL. The operator has not set --allow-image-urls."
            raise HttpError(400, message, param="messages")

    def _check_pixels(self, data: str, is_image: bool) -> None:
        """Engines go by the bytes, so anything that turns out to be an image counts."""
        try:
            pixels = count_pixels(base64.b64decode(data))
        except ValueError:
            pixels = None
        if pixels is None and is_image:
            message = f"An image must be one of {', '.join(FORMATS)}, in base64."
            raise HttpError(400, message, param="messages")
        self._pixels += pixels or 0
        if (pixels or 0) > MOST_PIXELS:
            raise HttpError(
                400, f"An image may have {MOST_PIXELS:,} pixels. Send smaller ones.", param="messages"
            )
        if self._pixels > MOST_PIXELS_IN_ALL:
            raise too_long(f"its images may have {MOST_PIXELS_IN_ALL:,} pixels in all.", "messages")


def count_pixels(data: bytes) -> int | None:
    """Read an image's size from its header, at a cost that the file cannot raise. None: it is no image."""
    if data.startswith(PNG_START) and data[12:16] == b"IHDR" and len(data) >= 24:
        width, height = struct.unpack(">II", data[16:24])  # Pillow would inflate every chunk of metadata.
        return int(width * height)
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(_FewReads(data), formats=[name for name in FORMATS if name != "PNG"])
    except (Image.DecompressionBombError, _EndlessHeader):
        return sys.maxsize
    except (OSError, ValueError):
        return None
    return int(image.width * image.height)


class _EndlessHeader(Exception):
    pass


class _FewReads(io.BytesIO):
    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > MOST_READS:
            raise _EndlessHeader
        return super().read(size)
