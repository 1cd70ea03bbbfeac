"""How a model's last hidden states become one vector for a text, or one score for a pair of texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    folder: str  # in the model's folder, with its config and weights
    inputs: int
    outputs: int
    activation: str  # the class's name in torch.nn, such as Tanh or Identity
    weights: str = "model.safetensors"  # in the folder; an older model has only pytorch_model.bin


@dataclass(frozen=True)
class TokenScoring:
    """How a language model reranks: the prompt for a pair, and the tokens whose logits give the score."""

    name: str  # of the prompt's format
    # Jinja templates, tokenized one by one. They read query, document and instruction, or `messages`.
    pieces: tuple[str, ...]
    yes: str | int  # a token, or a row of the output layer
    no: str | int | None = None  # None: the score is the logit of yes alone
    has_own_head: bool = False  # a classifier's layer with one row takes the output layer's place
    instruction: str = ""  # for a request that gives none
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the templates, such as bos_token
    is_assumed: bool = False  # only --task and the model's type point to this format


@dataclass(frozen=True)
class Pooling:
    """Pooling settings, as sentence-transformers has them. With no `modes`, the engine gives a score."""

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
    scoring: TokenScoring | None = None  # of a reranker whose engine gives a vector
