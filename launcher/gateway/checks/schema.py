"""The shape of a valid request, in OpenAI's terms. Engines answer some mistakes with a 500, or not at all.

known_fields.py decides about the fields that are not listed.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import ErrorDetails
from typing_extensions import Required, TypedDict

from launcher.backend.api import HttpError
from launcher.gateway import limits

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Listed = Annotated[list[T], Field(fail_fast=True, max_length=limits.MOST_LISTED)]
Object = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=-100, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]
Tokens = Annotated[Items[Count], Field(min_length=1)]
Stop = Annotated[str, Field(max_length=limits.LONGEST_STOP)]


class Function(TypedDict, total=False):
    name: Required[Annotated[str, Field(min_length=1)]]
    description: str | None
    parameters: Object | None
    strict: bool | None
    arguments: str | Object | None


class Tool(TypedDict):
    function: Function


class Call(Tool, total=False):
    id: str


class Part(TypedDict, total=False):
    type: Required[str]
    text: str


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | Listed[Part] | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: Listed[Call] | None
    tool_call_id: str | None


class JsonSchema(TypedDict, total=False):
    schema: Object | None


class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema", "structural_tag"]]
    json_schema: JsonSchema


class StructuredOutputs(TypedDict, total=False):
    json: Object | str | None
    choice: Annotated[Listed[str], Field(min_length=1)] | None
    regex: str | None
    grammar: str | None


@with_config(ConfigDict(strict=True))
class Fields(TypedDict, total=False):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MOST_MESSAGES)]
    prompt: str | Tokens | Annotated[Items[str | Tokens], Field(min_length=1)]
    tokens: Items[Count]
    stream: bool
    stream_options: Object
    max_tokens: Count
    max_completion_tokens: Annotated[Count, Field(ge=1)]
    n: Annotated[int, Field(ge=1, le=limits.MOST_REPLIES_TO_ONE_PROMPT)]
    stop: Stop | Annotated[Items[Stop], Field(max_length=limits.MOST_STOPS)]
    temperature: Annotated[float, Field(ge=0, le=100)]
    top_p: Share
    min_p: Share
    top_k: Annotated[int, Field(ge=-1, lt=2**31)]
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)]
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)]
    frequency_penalty: Weight
    presence_penalty: Weight
    logit_bias: (
        Annotated[dict[str, Weight | bool], Field(max_length=limits.MOST_BIASES)]
        | Annotated[Items[list[Any]], Field(max_length=limits.MOST_BIASES)]  # llama.cpp's own form
    )
    logprobs: Alternatives | bool
    top_logprobs: Alternatives
    prompt_logprobs: Alternatives
    n_probs: Alternatives
    store: bool
    suffix: str
    min_tokens: Count
    include_stop_str_in_output: bool
    cache_salt: str
    echo: bool
    ignore_eos: bool
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    bad_words: Listed[Stop]
    stop_token_ids: Listed[Count]
    tools: Annotated[Items[Tool], Field(max_length=limits.MOST_TOOLS)]
    tool_choice: Literal["none", "auto", "required"] | Tool
    parallel_tool_calls: bool
    response_format: ResponseFormat
    structured_outputs: StructuredOutputs
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    chat_template_kwargs: Object


FIELDS = TypeAdapter(Fields)


def validate(body: Object, fields: TypeAdapter[Any] = FIELDS) -> None:
    try:
        fields.validate_python(body)
    except ValidationError as error:
        # Of a union's complaints, the telling one is from the member whose type was right.
        problems = error.errors(include_input=False, include_url=False)
        problem = max(problems, key=_precision)
        name = str(problem["loc"][0]) if problem["loc"] else None
        place = _place(body, problem["loc"], problem["type"] == "missing")
        if problem["type"] == "extra_forbidden":
            raise HttpError(400, f"{place[:80]} is not supported.", "unsupported_parameter", name) from None
        raise HttpError(400, f"{place}: {problem['msg']}.", param=name) from None


def _precision(problem: ErrorDetails) -> tuple[bool, int, bool]:
    return problem["type"] == "too_long", len(problem["loc"]), not problem["type"].endswith("_type")


def _place(value: Any, location: tuple[int | str, ...], is_missing: bool) -> str:
    """Such as messages.2.role, without the names that pydantic gives to the members of a union."""
    steps = []
    for step in location:
        if step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int):
            steps.append(step)
            value = value[step]
    return ".".join(map(str, [*steps, *location[-1:] * is_missing])) or "the body"
