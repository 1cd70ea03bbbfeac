"""The images in a chat request."""

import base64
import io
import math
import os
import urllib.request
from typing import Any

from .parameters import ApiError

MOST_BYTES = 20 * 1024**2
MOST_PIXELS = 40_000_000
MOST_PIXELS_READ = 2**24  # by any model that we know
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
FETCH_TIMEOUT = 15


def load_image(url: str, may_fetch: bool) -> Any:
    """Read an image. The gateway checks URLs too, but only this code knows which ones it would open."""
    if not url.startswith("data:") and not may_fetch:
        raise ApiError(
            "Send the image as a data: URL. The operator has not set --allow-image-urls.", "messages"
        )
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(_read(url)), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        image = image.convert("RGB")
    except Exception as error:
        raise ApiError(f"The image could not be read: {error}", "messages") from error
    # Processors make several copies at full size before they shrink it further.
    return image.reduce(math.ceil(math.sqrt(image.width * image.height / MOST_PIXELS_READ)))


def _read(url: str) -> bytes:
    if url.startswith("data:"):
        return base64.b64decode(url.partition(",")[2])
    if not url.startswith(("http://", "https://")):
        path = urllib.request.url2pathname(url.removeprefix("file://"))
        if not os.path.isfile(path):
            raise ValueError("it is not a file")
        url = "file://" + urllib.request.pathname2url(os.path.abspath(path))
    with urllib.request.urlopen(url, timeout=FETCH_TIMEOUT) as response:
        data: bytes = response.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES:,} bytes")
    return data
