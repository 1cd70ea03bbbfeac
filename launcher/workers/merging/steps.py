"""How each tensor of a merged model is made. The plan writes these, and the worker reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AdaptedModule:
    """The adapter's part of one module."""

    path: str  # as in training, which rank_pattern and alpha_pattern refer to
    kind: Literal["linear", "transposed", "embedding"]
    tensors: Mapping[str, str]  # peft's name, such as lora_A.weight, to the name in the adapter's file
    tokens: tuple[int, ...] = ()  # the rows that it replaces, if it trains single tokens


@dataclass(frozen=True)
class Step:
    source: str  # the tensor to start from
    is_saved: bool = False  # that is the adapter's, not the base's
    rows: int | None = None  # for another vocabulary
    layer: AdaptedModule | None = None

    @property
    def changes_values(self) -> bool:
        return self.is_saved or self.rows is not None or self.layer is not None


@dataclass(frozen=True)
class Merge:
    steps: Mapping[str, Step]  # by the name of the tensor that each makes
    sizes: Mapping[str, int]  # the number of values in each of those
    added_values: int
    vocabulary: int | None  # if it changes
    unties: bool  # the output layer was the embedding, and now differs from it
    has_own_output: bool  # whatever the config or its defaults say about tying
