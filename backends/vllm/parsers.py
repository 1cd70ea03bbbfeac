"""Which of vLLM's parsers read a model's tool calls and its reasoning."""

import json

from launcher.backend import Model, Site

from .. import common

TOOL_PARSERS = {"hermes": "hermes", "qwen3-xml": "qwen3_coder", "llama3": "llama3_json", "mistral": "mistral"}
TOOL_PARSERS_BY_TYPE = {
    "gpt_oss": "openai",
    "deepseek_v3": "deepseek_v3",
    "glm4_moe": "glm45",
    "internlm2": "internlm",
}
REASONING_PARSERS = {"<seed:think>": "seed_oss", "<|channel>thought": "gemma4"}


def for_tools(model: Model) -> str | None:
    return TOOL_PARSERS_BY_TYPE.get(model.text_type) or TOOL_PARSERS.get(model.tool_format or "")


def for_reasoning(model: Model, site: Site) -> str | None:
    """The value of --reasoning-parser. None: the gateway parses, or vLLM chooses, as for gpt-oss."""
    reasoning = model.reasoning
    if reasoning.markers is None or not common.suits_reasoning_parsers(model, site):
        return None
    if reasoning.markers.opener != "<think>":
        return REASONING_PARSERS.get(reasoning.markers.opener)
    # These three take the reply to begin inside the thought, unless their switch is off.
    if "enable_thinking" in reasoning.switches:
        return "qwen3"
    if reasoning.switches:
        return "deepseek_v3"
    return "deepseek_r1" if reasoning.is_always_open else None


def template_defaults(model: Model) -> str | None:
    """The value of --default-chat-template-kwargs, which tells the parser whether thinking is on."""
    reasoning = model.reasoning
    if not reasoning.is_off_by_default and "thinking" not in reasoning.switches:
        return None
    return json.dumps(dict.fromkeys(reasoning.switches, not reasoning.is_off_by_default))
