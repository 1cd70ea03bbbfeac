"""The APIs that clients speak. Each parses its requests, renders its replies and formats its errors."""

from launcher.gateway.dialects import anthropic, embeddings, openai, rerank, responses, tgi, tokenize
from launcher.gateway.http.dialect import Dialect

DIALECTS = (
    openai.DIALECT,
    embeddings.DIALECT,
    rerank.DIALECT,
    responses.DIALECT,
    anthropic.DIALECT,
    tgi.DIALECT,
    tokenize.DIALECT,
)


def dialect_for(path: str) -> Dialect:
    """A path that no dialect owns gets OpenAI's errors."""
    return next((dialect for dialect in DIALECTS if dialect.owns(path)), openai.DIALECT)
