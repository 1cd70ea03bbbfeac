"""The APIs that clients speak. Each parses its requests, renders its replies and formats its errors."""

from launcher.gateway.dialects import (
    anthropic,
    embeddings,
    infill,
    ollama,
    openai,
    rerank,
    responses,
    tgi,
    tokenize,
)
from launcher.gateway.http.dialect import Dialect

DIALECTS = (
    openai.DIALECT,
    Dialect([*embeddings.routes, *rerank.routes, *tokenize.routes], openai.format_error),
    responses.DIALECT,
    anthropic.DIALECT,
    tgi.DIALECT,
    infill.DIALECT,
    *ollama.DIALECTS,
)


def dialect_for(path: str) -> Dialect:
    """A path that no dialect owns gets OpenAI's errors."""
    return next((dialect for dialect in DIALECTS if dialect.owns(path)), openai.DIALECT)
