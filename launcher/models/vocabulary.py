"""The tokens in a tokenizer's files. An unknown layout raises one of `UNKNOWN_LAYOUT`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from launcher.models.config_values import as_list
from launcher.models.model_files import ModelFiles
from launcher.units import KIB

UNKNOWN_LAYOUT = (TypeError, AttributeError, LookupError, ValueError)
ADDED_TOKEN = re.compile(r'"id":\s*(\d+),\s*"content":\s*("(?:\\.|[^"\\])*")')


def read_tokenizer_config(source: ModelFiles) -> dict[str, Any]:
    return source.read_json("tokenizer_config.json", cause="tokenizer-broken")


def end_token_ids(*configs: Mapping[str, Any]) -> list[int]:
    """The `eos_token_id`s of these configs, in their order."""
    ids = (id for config in configs for id in as_list(config.get("eos_token_id")))
    return [id for id in ids if type(id) is int and id >= 0]


def token_text(token: Any) -> Any:
    """The text of a token, which tokenizer_config.json may give as a table."""
    return token.get("content") if isinstance(token, dict) else token


def ids_by_token(vocabulary: Any) -> Mapping[str, int]:
    """Token ids from vocab.json, or from the same table in tokenizer.json."""
    if isinstance(vocabulary, list):  # Unigram: pairs of a token and its score.
        return {token: id for id, (token, _) in enumerate(vocabulary)}
    return dict(vocabulary)


def declared_tokens(tokenizer_config: Mapping[str, Any]) -> dict[int, str]:
    added = tokenizer_config.get("added_tokens_decoder", {})
    return {int(id): entry["content"] for id, entry in added.items()}


def added_tokens(source: ModelFiles, name: str) -> dict[int, str]:
    """The first added tokens of tokenizer.json, by id. They begin the file, so little of it is read."""
    with source.open(name) as file:
        start = file.read(128 * KIB).decode(errors="replace")
    return {int(id): json.loads(text) for id, text in ADDED_TOKEN.findall(start)}


def special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The variables such as bos_token that a template may read."""
    extra = settings.get("extra_special_tokens")
    named = {**settings, **extra} if isinstance(extra, dict) else settings
    tokens = {}
    for name, value in named.items():
        text = token_text(value)
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens
