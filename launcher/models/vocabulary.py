"""The tokens in a tokenizer's files. An unknown layout raises one of `UNKNOWN_LAYOUT`."""

from collections.abc import Mapping
from typing import Any

UNKNOWN_LAYOUT = (TypeError, AttributeError, LookupError, ValueError)


def ids_by_token(vocabulary: Any) -> Mapping[str, int]:
    """Token ids from vocab.json, or from the same table in tokenizer.json."""
    if isinstance(vocabulary, list):  # Unigram: pairs of a token and its score.
        return {token: id for id, (token, _) in enumerate(vocabulary)}
    return dict(vocabulary)


def declared_tokens(tokenizer_config: Mapping[str, Any]) -> dict[int, str]:
    added = tokenizer_config.get("added_tokens_decoder", {})
    return {int(id): entry["content"] for id, entry in added.items()}
