"""Encodes a prompt's images one at a time, and keeps the results for later turns of a conversation."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from launcher.workers.openai_api.images import ProcessedImage
from launcher.workers.openai_api.prompts import Prompt

from .sizes import KEPT_IMAGE_BYTES


@dataclass(frozen=True)
class Features:
    """What the vision encoder makes of an image: a row for each of its tokens in the prompt."""

    rows: Any  # [layers, tokens, width]: the input embeddings, and then any that deeper layers add
    output_class: Any
    is_list: bool  # whether the model takes a list of tensors, or one tensor

    def as_output(self, rows: Any) -> Any:
        """Some rows, in the form in which the encoder returned them."""
        first, *deeper = ([layer] if self.is_list else layer[None] for layer in rows)
        return self.output_class(pooler_output=first, **({"deepstack_features": deeper} if deeper else {}))


class ImageEncoder:
    def __init__(self, model: Any, moved: Callable[[Any], Any]) -> None:
        self.token: int = model.config.image_token_id
        self._encode = model.base_model.get_image_features
        self._accepted = inspect.signature(self._encode).parameters
        self._moved = moved
        self._kept: dict[tuple[str, bytes], Features] = {}  # by salt and digest; the last used comes last

    @staticmethod
    def is_possible(model: Any) -> bool:
        """Whether the model takes images that are already encoded."""
        takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
        has_token = getattr(model.config, "image_token_id", None) is not None
        return takes_features and has_token and hasattr(model.base_model, "get_image_features")

    def features_of(self, image: ProcessedImage, cache_salt: str) -> Features:
        key = (cache_salt, image.digest)
        features = self._kept.pop(key, None) or self._compute(image)
        self._kept[key] = features
        while len(self._kept) > 1 and sum(f.rows.nbytes for f in self._kept.values()) > KEPT_IMAGE_BYTES:
            del self._kept[next(iter(self._kept))]
        return features

    def _compute(self, image: ProcessedImage) -> Features:
        inputs = {name: self._moved(value) for name, value in image.inputs.items() if name in self._accepted}
        output = self._encode(**inputs, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        rows = [torch.cat([part.reshape(-1, part.shape[-1]) for part in layer]) for layer in layers]
        stacked = torch.stack([layer.to(rows[0].device) for layer in rows])
        return Features(stacked, type(output), not torch.is_tensor(output.pooler_output))


class PromptImages:
    """The images of one prompt, and the positions of their tokens."""

    def __init__(self, encoder: ImageEncoder, prompt: Prompt, cache_salt: str) -> None:
        self._cache_salt = cache_salt
        self._encoder = encoder
        self._placed: list[tuple[ProcessedImage, list[int]]] = []
        positions = [position for position, token in enumerate(prompt.tokens) if token == encoder.token]
        for image in prompt.images:
            count = image.tokens.count(encoder.token)
            self._placed.append((image, positions[:count]))
            positions = positions[count:]
        if positions or not all(own for _, own in self._placed):
            raise ValueError("The prompt's image tokens do not match its images.")

    def marked(self, tokens: list[int]) -> list[int]:
        """The tokens with a number of each image's own in its place, since all images have the same token."""
        marked = list(tokens)
        for image, positions in self._placed:
            mark = -1 - int.from_bytes(image.digest[:7], "big")
            for position in positions:
                marked[position] = mark
        return marked

    def inputs_for(self, start: int, end: int) -> dict[str, Any]:
        """The model's arguments for the images among these tokens. Others are not encoded."""
        parts = []
        for image, positions in self._placed:
            rows = [row for row, position in enumerate(positions) if start <= position < end]
            if rows:
                features = self._encoder.features_of(image, self._cache_salt)
                if features.rows.shape[1] != len(positions):
                    raise ValueError("The prompt's image tokens do not match its images.")
                parts.append(features.rows[:, rows[0] : rows[-1] + 1])
        return {"mm_encoder_outputs": {"image": features.as_output(torch.cat(parts, dim=1))}} if parts else {}
