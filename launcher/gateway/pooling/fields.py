"""The fields of requests to embed and to rerank. Any other is refused, since no engine would see it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from launcher.backend.api import HttpError
from launcher.gateway.checks.schema import Count, Tokens
from launcher.gateway.limits import MOST_INPUTS
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.upstream import Upstream

T = TypeVar("T")
Inputs = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=MOST_INPUTS)]
Positive = Annotated[Count, Field(ge=1)]


class SharedFields(TypedDict, total=False):
    model: str
    user: str
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)]  # vLLM's
    truncate: bool | Literal["NONE", "END"]  # Ollama's and Jina's; Cohere's
    truncation: bool  # Voyage's


@with_config(ConfigDict(strict=True, extra="forbid"))
class EmbedFields(SharedFields, total=False):
    input: Required[str | Inputs[str] | Tokens | Inputs[Tokens]]
    encoding_format: Literal["float", "base64"]
    dimensions: Positive
    prompt_name: str
    input_type: str


@with_config(ConfigDict(strict=True, extra="forbid"))
class Document(TypedDict):
    text: str


@with_config(ConfigDict(strict=True, extra="forbid"))
class RerankFields(SharedFields, total=False):
    query: Required[str]
    documents: Required[Inputs[str | Document]]
    top_n: Count
    return_documents: bool
    max_tokens_per_doc: Positive


EMBED_FIELDS, RERANK_FIELDS = TypeAdapter(EmbedFields), TypeAdapter(RerankFields)


def read_limit(body: Mapping[str, Any], upstream: Upstream) -> Limit:
    switches = [body[name] not in (False, "NONE") for name in ("truncate", "truncation") if name in body]
    tokens = body.get("truncate_prompt_tokens")
    if tokens == 0:
        message = "truncate_prompt_tokens is a number of tokens, or -1 for the whole context."
        raise HttpError(400, message, param="truncate_prompt_tokens")
    if False in switches and (True in switches or tokens):
        raise HttpError(400, "The request both asks for truncation and forbids it.", param="truncate")
    # Cohere's API truncates whatever is still too long after max_tokens_per_doc.
    truncates = switches[0] if switches else "max_tokens_per_doc" in body
    return Limit.of(upstream, tokens or (-1 if truncates else None))
