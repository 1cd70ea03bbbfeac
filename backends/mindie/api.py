"""How MindIE's routes differ from OpenAI's."""

from launcher.backend.api import Api, Json, Request


class MindIeApi(Api):
    def request_body(self, request: Request, model: str) -> Json:
        """It may not accept `stream_options`, so the gateway adds none for its own metrics."""
        body = super().request_body(request, model)
        if not request.wants_usage:
            body.pop("stream_options", None)
        return body


API = MindIeApi(
    lacks=frozenset({"response_format", "logit_bias", "echo", "logprobs", "top_logprobs"}),
    finish_reasons={"eos_token": "stop", "stop_sequence": "stop"},
    extensions=frozenset({"chat_template_kwargs", "ignore_eos", "stop_token_ids"}),
    reads_named_tool=False,
)
