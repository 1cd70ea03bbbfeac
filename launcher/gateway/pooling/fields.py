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
from launcher.models.pooling import Pooling

T = TypeVar("T")
Inputs = Annotated[list[T], Field(fail_fast=True, min_length=1, max_length=MOST_INPUTS)]
Positive = Annotated[Count, Field(ge=1)]
FOR_QUERIES, FOR_DOCUMENTS = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
# What a text is for, in the words of Cohere, Voyage and NVIDIA, and the names of the prompts that suit it.
INPUT_TYPES = {
    **dict.fromkeys(FOR_QUERIES, FOR_QUERIES),
    **dict.fromkeys(FOR_DOCUMENTS, FOR_DOCUMENTS),
    "classification": ("Classification",),
    "clustering": ("Clustering",),
}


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
    instruction: str  # for a model that reads a prompt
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
    by_default = "max_tokens_per_doc" in body or upstream.rules.presets.truncates
    truncates = switches[0] if switches else by_default
    return Limit.of(upstream, tokens or (-1 if truncates else None))


def choose_prompt(pooling: Pooling, name: str | None = None, input_type: str | None = None) -> str:
    """The prompt that goes in front of a text. A model may have none for an input type; that is no error."""
    prompts = pooling.prompts
    if name is not None and input_type is not None:
        raise HttpError(400, "Send prompt_name or input_type, not both.", param="input_type")
    if name is not None and name not in prompts:
        message = f"The model has no prompt called {name[:80]!r}; it has {', '.join(prompts) or 'none'}."
        raise HttpError(400, message, param="prompt_name")
    if input_type is not None and input_type not in (known := {**INPUT_TYPES, **prompts}):
        raise HttpError(400, f"input_type is one of {', '.join(known)}.", param="input_type")
    names = (input_type, *INPUT_TYPES.get(input_type, ())) if input_type else ()
    suitable = [each for each in names if each in prompts]
    # sentence-transformers saves empty prompts for query and document beside the model's own.
    filled = [each for each in suitable if prompts[each]]
    return prompts.get(next(iter(filled + suitable), name or pooling.default_prompt or ""), "")
