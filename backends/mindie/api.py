"""How MindIE's routes differ from OpenAI's."""

from launcher.backend.api import ALL_SAMPLING, Api, Json, Request

from ..common import SendEndTokens


class MindIeApi(Api):
    def request_body(self, request: Request, model: str) -> Json:
        """It may not accept `stream_options`, so the gateway adds none for its own metrics."""
        body = super().request_body(request, model)
        if not request.wants_usage:
            body.pop("stream_options", None)
        if body.get("top_k") == 0:  # It has no value for "no limit".
            del body["top_k"]
        return body


API = MindIeApi(
    lacks=frozenset({"response_format", "logit_bias", "echo", "min_p", "logprobs", "top_logprobs"}),
    finish_reasons={"eos_token": "stop", "stop_sequence": "stop"},
    extensions=frozenset({"chat_template_kwargs", "ignore_eos", "stop_token_ids"}),
    sampling=ALL_SAMPLING - {"min_p"},
    stages=(SendEndTokens,),
    reads_named_tool=False,
    separates_caches="if told",
)
