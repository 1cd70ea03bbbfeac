"""An image's size, from its header, at a cost that the file cannot raise."""

import io
import struct
import sys
import warnings

from launcher.workers.openai_api.images import FORMATS

PNG_START = b"\x89PNG\r\n\x1a\n"
MOST_READS = 4096  # A camera's file takes about a hundred.


def count_pixels(data: bytes) -> int | None:
    """None if it is not an image in a format that we know."""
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
