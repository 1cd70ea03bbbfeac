"""Ollama's `options`, as OpenAI's fields."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from launcher.backend.api import HttpError, Json, Request
from launcher.gateway.checks.schema import validate
from launcher.gateway.dialects.parsing import other_fields
from launcher.gateway.limits import UNKNOWN_CONTEXT
from launcher.gateway.upstream import Upstream
from launcher.models.answer_rules import NEUTRAL_SAMPLING

# How to load a model, which the plan decides; and what Ollama reads only to shift a full context.
WITHOUT_EFFECT = frozenset(
    """num_batch num_gpu main_gpu num_thread use_mmap use_mlock numa low_vram f16_kv logits_all vocab_only
    embedding_only draft_num_predict num_keep penalize_newline""".split()
)
NEUTRAL_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's defaults
USUAL_WINDOW = 64  # Ollama's default, which clients send for "not set"

Whole = Annotated[int, Field(lt=2**31)]


class WholeOptions(TypedDict, total=False):
    """Clients send these as 40.0 too. The other options are validated as OpenAI's fields."""

    num_ctx: Whole | None
    num_predict: Whole | None
    repeat_last_n: Whole | None
    top_k: Whole | None
    seed: int | None


class WithOptions(TypedDict, total=False):
    options: WholeOptions


FIELDS = TypeAdapter(WithOptions)


@dataclass(frozen=True)
class Options:
    sampling: Json  # under OpenAI's names. Unknown ones are kept, for the checks to refuse.
    num_ctx: int | None
    num_predict: int | None  # below 1: no limit
    repeat_last_n: int | None

    @classmethod
    def read(cls, body: Json) -> "Options":
        validate(body, FIELDS)
        given: dict[str, Any] = {**body.get("options", {}), **FIELDS.validate_python(body).get("options", {})}
        not_null = {name: value for name, value in given.items() if value is not None}
        sampling = other_fields(not_null, WITHOUT_EFFECT, refused=("messages", "prompt"))
        num_ctx = sampling.pop("num_ctx", 0)
        num_predict = sampling.pop("num_predict", None)
        repeat_last_n = sampling.pop("repeat_last_n", None)
        if "repeat_penalty" in sampling:
            sampling["repetition_penalty"] = sampling.pop("repeat_penalty")
        if repeat_last_n == 0:
            sampling |= NEUTRAL_PENALTIES
        if sampling.get("top_k", 0) < 0:
            sampling["top_k"] = 0
        return cls(sampling, num_ctx if num_ctx > 0 else None, num_predict, repeat_last_n)

    def fields(self, upstream: Upstream, is_chat: bool) -> Json:
        """With a limit for the reply wherever another default would apply, as a completion's 16 tokens do."""
        fields = _usual_sampling(upstream)
        preset = upstream.rules.presets.defaults.get("max_tokens")
        limit = preset if self.num_predict is None else self.num_predict
        if limit and limit > 0:
            fields["max_tokens"] = limit
        elif preset or not is_chat:
            fields["max_tokens"] = upstream.context or UNKNOWN_CONTEXT
        return fields | self.sampling

    def with_penalty_window(self, request: Request, upstream: Upstream) -> Request:
        """Apply `repeat_last_n`. Without it, the penalties count the whole context."""
        window = self.repeat_last_n or 0
        is_penalised = any(request.fields.get(name, off) != off for name, off in NEUTRAL_PENALTIES.items())
        if not is_penalised or not 0 < window < (upstream.context or UNKNOWN_CONTEXT):
            return request
        if "repeat_last_n" in (upstream.api.extensions or ()):
            return request.changed(repeat_last_n=window)
        if window == USUAL_WINDOW:
            return request
        message = f"The penalties of {upstream.backend} count the whole context. Leave out repeat_last_n."
        raise HttpError(400, message, "unsupported_parameter", "repeat_last_n")


def _usual_sampling(upstream: Upstream) -> Json:
    """Ollama's defaults, if the model's files have none. Its presets and the engine's flags come first."""
    rules = upstream.rules
    unset = rules.sampling.keys() - rules.presets.defaults.keys()
    if any(rules.sampling[name] != NEUTRAL_SAMPLING[name] for name in unset):
        return {}
    return {name: value for name, value in USUAL_SAMPLING.items() if name in unset & upstream.api.sampling}
