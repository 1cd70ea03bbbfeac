"""How MindIE's routes differ from OpenAI's."""

from launcher.backend import Api

API = Api(
    lacks=frozenset({"response_format", "logit_bias", "echo", "logprobs", "top_logprobs"}),
    finish_reasons={"eos_token": "stop", "stop_sequence": "stop"},
    streams_usage=False,
    extensions=frozenset({"chat_template_kwargs", "ignore_eos", "stop_token_ids"}),
    reads_named_tool=False,
)
