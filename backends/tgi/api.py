"""How TGI's routes differ from OpenAI's."""

from launcher.backend.api import (
    Api,
    BackendStage,
    Delta,
    Events,
    HttpError,
    Json,
    Request,
    TrimStopText,
    edit_deltas,
)

MISREAD = {"presence_penalty"}  # It takes that, plus 2, for a repetition penalty.


def _rewrite(body: Json) -> Json:
    if body.get("top_p") == 1:  # It refuses that value, which is its default.
        del body["top_p"]
    if pattern := body.pop("structured_outputs", {}).get("regex"):
        body["response_format"] = {"type": "regex", "value": pattern}
    elif asked := body.get("response_format"):
        schema = asked.get("json_schema", {}).get("schema") or {"type": "object"}
        body["response_format"] = {"type": "json", "value": schema}
    return body


class DropEndToken(BackendStage):
    """The last chunk of a streamed completion has the end token as its text."""

    def __call__(self, request: Request) -> Events:
        events = self.inner(request)
        return edit_deltas(events, self._drop) if request.streams and not request.is_chat else events

    def _drop(self, delta: Delta) -> None:
        if delta.choice.get("finish_reason") == "eos_token":
            delta.text = ""


class TgiApi(Api):
    def check(self, request: Request) -> None:
        if request.is_chat and request.fields.get("repetition_penalty", 1) != 1:
            message = "tgi takes repetition_penalty only in a completion."
            raise HttpError(400, message, "unsupported_parameter", "repetition_penalty")


API = TgiApi(
    lacks=frozenset({"n", "logit_bias", "echo", "top_k", "min_p", "logprobs", "top_logprobs"} | MISREAD),
    finish_reasons={"stop_sequence": "stop", "eos_token": "stop"},
    reads_token_ids=False,
    extensions=frozenset({"guided_regex"}),
    rewrite=_rewrite,
    stages=(TrimStopText, DropEndToken),
    separates_caches="if told",
)
