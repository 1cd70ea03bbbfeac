"""How TGI's routes differ from OpenAI's."""

from typing import Any

from launcher.backend import Api

MISREAD = {"presence_penalty"}  # It takes that, plus 2, for a repetition penalty.


def _with_own_formats(body: dict[str, Any]) -> dict[str, Any]:
    if pattern := body.pop("structured_outputs", {}).get("regex"):
        body["response_format"] = {"type": "regex", "value": pattern}
    elif asked := body.get("response_format"):
        schema = asked.get("json_schema", {}).get("schema") or {"type": "object"}
        body["response_format"] = asked if "value" in asked else {"type": "json", "value": schema}
    return body


API = Api(
    lacks=frozenset({"n", "logit_bias", "echo", "top_k", "logprobs", "top_logprobs"} | MISREAD),
    rejected_defaults={"top_p": 1},
    finish_reasons={"stop_sequence": "stop", "eos_token": "stop"},
    keeps_stop_text=True,
    end_token_reason="eos_token",
    reads_token_ids=False,
    extensions=frozenset({"guided_regex"}),
    rewrite=_with_own_formats,
)
