"""Questions about images."""

import base64
import struct
import zlib


def plain_png(red, green, blue, width=64, height=8):
    """Wide unless asked otherwise, so that it is cut into few tiles."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = (b"\0" + bytes([red, green, blue]) * width) * height
    image = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def about(url):
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What color is this image?"},
    ]
    return [{"role": "user", "content": parts}]
