"""How a model's last hidden states become one vector for a text, or one score for a pair of texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    folder: str  # in the model's folder, with its config and weights
    inputs: int
    outputs: int
    activation: str  # the class's name in torch.nn, such as Tanh or Identity
    weights: str = "model.safetensors"  # in the folder; an older model has only pytorch_model.bin


@dataclass(frozen=True)
class Pooling:
    """Pooling settings, as sentence-transformers has them. A reranker uses `activation` and `lower_case`."""

    modes: tuple[str, ...] = ("mean",)  # cls, mean, lasttoken, max, ...; several are concatenated
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int = 0  # of the vector, after the dense layers
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, such as query: text to put in front
    default_prompt: str | None = None  # a name in `prompts`
    includes_prompt: bool = True  # if not, the prompt's tokens are left out of the pooling
    lower_case: bool = False  # the text is made lower case before the tokenizer sees it
    activation: str = "Sigmoid"  # of a reranker's score: Sigmoid or Identity
    is_truncated: bool = False  # last of all, the vector is cut to `dimensions`, and not normalised again
    is_assumed: bool = False  # the model's files name no pooling, so this is sentence-transformers' default
