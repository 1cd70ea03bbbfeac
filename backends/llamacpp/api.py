"""How llama-server's routes differ from OpenAI's."""

import json
from typing import Any

from launcher.backend import Api, GgufTask, PoolingApi, TokenRoutes

from .pooling import BATCH_TOKENS


def _with_own_constraints(body: dict[str, Any]) -> dict[str, Any]:
    asked = body.pop("structured_outputs", {})
    if choices := asked.get("choice"):
        body["grammar"] = "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in choices)
    elif "grammar" in asked:
        body["grammar"] = asked["grammar"]
    if asked and "messages" in body and body.get("tool_choice") != "required":
        # A grammar holds from the first token, and leaves no room for a call.
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}
        body["tool_choice"] = "none"
    if body.get("tool_choice") == "required":  # A schema would win over the call.
        body.pop("response_format", None)
        body.pop("grammar", None)
    if response_format := body.get("response_format"):
        # An empty schema would allow any text, and completions read only their own field.
        schema = response_format.get("json_schema", {}).get("schema") or {"type": "object"}
        if "prompt" in body:
            body["json_schema"] = schema
        elif response_format["type"] in ("json_object", "json_schema"):
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return body


API = Api(
    extra_routes=frozenset({"/v1/embeddings"}),
    lacks=frozenset({"echo"}),
    mislabelled_errors=(
        r"(?i)failed to parse|json\.exception|jinja|template|_M_range_check|grammar"
        r"|not supported|unsupported|invalid (?!input batch)|too large to process"
    ),
    # The second is what a full cache looks like while drafts are being checked.
    overflow_error="Context size has been exceeded|is not inside the current sub-batch",
    renamed={"repetition_penalty": "repeat_penalty"},
    extensions=frozenset(
        """guided_choice guided_grammar constrained_completions chat_template_kwargs
        continue_final_message ignore_eos""".split()
    ),
    reads_named_tool=False,
    forces_calls=False,
    thinks_before_grammar=False,
    rewrite=_with_own_constraints,
    token_routes=TokenRoutes(
        "content", "add_special", "/apply-template", "/v1/chat/completions/input_tokens"
    ),
    owner="llamacpp",
    pooling=PoolingApi(
        raw={"embd_normalize": -1},
        normalized={"embd_normalize": 2},
        tokenizer_file=GgufTask.TOKENIZER,
        embeds_pairs=True,
        tokens_at_once=BATCH_TOKENS,
    ),
)
