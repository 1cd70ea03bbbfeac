"""The images in a chat request."""

import base64
import hashlib
import io
import math
import os
import re
import urllib.request
from dataclasses import dataclass, replace
from typing import Any

from .parameters import ApiError

MOST_BYTES = 20 * 1024**2
MOST_PIXELS = 40_000_000
MOST_PIXELS_READ = 2**24  # by any model that we know
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
FETCH_TIMEOUT = 15
FOR_THE_TEXT = re.compile(r"input_ids|position_ids|\w*token_type_ids|(cross_)?attention_mask")


@dataclass(frozen=True)
class ProcessedImage:
    """What a model's processor makes of one image, or of several that cannot be told apart."""

    tokens: list[int]  # of a prompt that has only this image
    inputs: dict[str, Any]  # for the vision encoder
    digest: bytes  # of the inputs

    @classmethod
    def of(cls, processed: dict[str, Any]) -> "ProcessedImage":
        inputs = {name: value for name, value in processed.items() if not FOR_THE_TEXT.fullmatch(name)}
        return cls(processed["input_ids"][0].tolist(), inputs, _digest(inputs))

    def without_values(self) -> "ProcessedImage":
        """The same with only the tensors' shapes, which take no memory."""
        shapes = {name: getattr(value, "shape", None) for name, value in self.inputs.items()}
        return replace(self, inputs=shapes)


def separate(together: dict[str, Any], alone: list[ProcessedImage]) -> list[ProcessedImage]:
    """Each image's part of what the processor made of them all. `alone` has the shapes of each by itself.

    Some processors pad or tile an image differently beside others. Then the images stay together.
    """
    images = []
    used: dict[str, int] = {}
    for image in alone:
        inputs = {}
        for name, shape in image.inputs.items():
            start = used.get(name, 0)
            if shape is None or name not in together or start + shape.numel() > together[name].numel():
                return [ProcessedImage.of(together)]
            used[name] = start + shape.numel()
            inputs[name] = together[name].reshape(-1)[start : used[name]].view(shape)
        images.append(replace(image, inputs=inputs))
    is_all = all(together[name].numel() == count for name, count in used.items())
    if images and is_all and all(_digest(image.inputs) == image.digest for image in images):
        return images
    return [ProcessedImage.of(together)]


def _digest(inputs: dict[str, Any]) -> bytes:
    import torch

    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if torch.is_tensor(value):
            digest.update(repr(value.shape).encode())
            digest.update(value.contiguous().reshape(-1).view(torch.uint8).numpy())
        elif isinstance(value, list | tuple):
            digest.update(repr(len(value)).encode())
            for item in value:
                add(item)
        else:
            digest.update(repr(value.tolist() if hasattr(value, "tolist") else value).encode())

    add(list(inputs.items()))
    return digest.digest()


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
