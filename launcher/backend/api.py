"""How an engine's HTTP routes differ from OpenAI's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# Ways to shape a reply that only some engines have. The others would ignore them, and answer with a 200.
EXTENSIONS = frozenset(
    """guided_choice guided_regex guided_grammar guided_options constrained_completions
    chat_template_kwargs continue_final_message prompt_logprobs ignore_eos min_tokens bad_words
    allowed_token_ids stop_token_ids include_stop_str_in_output truncate_prompt_tokens use_beam_search
    best_of suffix functions""".split()
)


@dataclass(frozen=True)
class TokenRoutes:
    """An engine's own /tokenize and /detokenize. The defaults are vLLM's."""

    text_field: str = "prompt"
    special_field: str = "add_special_tokens"
    template_route: str | None = None  # renders messages, if /tokenize does not take them
    count_route: str | None = None  # gives a chat's `input_tokens`, with its images; old builds may lack it


@dataclass(frozen=True)
class PoolingApi:
    """For an engine that embeds or reranks, and leaves lengths and activations to the gateway."""

    raw: Mapping[str, Any]  # request fields that ask for vectors and scores as the model gives them
    normalized: Mapping[str, Any]  # request fields that ask for vectors of length 1
    tokenizer_file: str = "tokenizer.json"  # beside the weights; without it, `token_routes` count the tokens
    # With that file, a pair's score is the embedding of its ids, each plus its type times the file's size.
    embeds_pairs: bool = False
    tokens_at_once: int | None = None  # It may fail with more in flight, unless they are of one input.


@dataclass(frozen=True)
class Api:
    """How an engine's OpenAI routes differ from OpenAI's."""

    extra_routes: frozenset[str] = frozenset()  # /v1/embeddings, if it has that for a model that generates
    lacks: frozenset[str] = frozenset()  # request fields that it cannot honour
    rejected_defaults: Mapping[str, Any] = field(default_factory=dict)  # values that it must not be sent
    renamed: Mapping[str, str] = field(default_factory=dict)  # request fields, from OpenAI's name to its own
    finish_reasons: Mapping[str, str] = field(default_factory=dict)  # from its words to OpenAI's
    mislabelled_errors: str | None = None  # a pattern for the 500s that are really the client's mistakes
    overflow_error: str | None = None  # a pattern for its error, if a full cache makes requests fail
    streams_usage: bool = True  # it accepts stream_options.include_usage
    keeps_stop_text: bool = False  # its replies end with the stop string
    end_token_reason: str | None = None  # marks a streamed completion chunk whose text is only the end token
    reads_token_ids: bool = True  # as a prompt
    extensions: frozenset[str] | None = None  # those of `EXTENSIONS` that it honours; None: all are passed on
    reads_named_tool: bool = True  # if not, it is offered that tool alone, and required to call it
    forces_calls: bool = True  # if not, the model is first left free, and forced only if it does not call
    joins_tools_and_schema: bool = False  # a reply under a schema can still be a tool call
    thinks_before_grammar: bool = True  # if not, what it calls reasoning under a grammar is the answer
    rewrite: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # a request's last change
    token_routes: TokenRoutes | None = None  # None: the gateway reads the model's tokenizer.json
    owner: str | None = None  # `owned_by` in its list of models, by which --attach knows it
    pooling: PoolingApi | None = None  # None: it truncates, normalises and activates as the model says
    load_gauges: Mapping[str, str] = field(default_factory=dict)  # at its /metrics: "waiting", "cache_use"
    gives_several_replies: bool = True  # if not, `n` and a list of prompts are sent as one request each

    @cached_property
    def missing(self) -> frozenset[str]:
        """All that the gateway refuses for this engine."""
        extensions = EXTENSIONS if self.extensions is None else self.extensions
        return self.lacks | (EXTENSIONS - extensions) | (set() if self.reads_token_ids else {"token_prompts"})

    def is_known_to_have(self, feature: str) -> bool:
        return feature in (self.extensions or ()) if feature in EXTENSIONS else feature not in self.missing
