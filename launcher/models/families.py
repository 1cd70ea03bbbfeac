"""What is known about families of models, keyed by `model_type`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

FAMILIES = json.loads(Path(__file__).with_name("architectures.json").read_bytes())
# Their activations pass 65504, so float16 gives NaN or empty text.
OVERFLOW_IN_FLOAT16 = frozenset(
    {"gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "shieldgemma2", "glm4", "plamo2"}
    | {"t5", "mt5", "umt5", "longt5", "t5gemma", "t5gemma2"}
)
# Their positions start after the padding token's id, so they take fewer tokens than they have positions.
POSITIONS_AFTER_PADDING = frozenset(
    """camembert data2vec-text esm ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta
    xlm-roberta-xl xmod""".split()
)


@dataclass(frozen=True)
class Family:
    """The transformers classes and defaults of a model type. scripts/list_architectures.py lists them."""

    text: str | None = None  # the class that generates from text
    vision: str | None = None  # the class that takes images too
    text_type: str | None = None  # the model type of a nested text config that names none
    defaults: Mapping[str, int] = field(default_factory=dict)
    masked: str | None = None  # the class that fills in masked tokens, which an encoder has
    classifier: str | None = None  # the class that scores a whole text
    seq2seq: str | None = None  # the class that generates with an encoder and a decoder

    @property
    def reads_text(self) -> bool:
        return bool(self.text or self.masked or self.classifier or self.seq2seq)


def family(model_type: str) -> Family:
    return Family(**FAMILIES.get(model_type, {}))
