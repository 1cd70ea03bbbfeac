"""Which of lmdeploy's parsers read a model's tool calls and its reasoning."""

from launcher.backend import Job, Model, Site

from .. import common

TOOL_PARSERS = {"qwen3-xml": "qwen3coder", "hermes": "qwen", "llama3": "llama3"}
TOOL_PARSERS_BY_TYPE = {
    "internlm2": "internlm",
    "glm4_moe": "glm47",
    "kimi_k2": "kimi-k2",
    "deepseek_v32": "deepseek-v32",
    "deepseek_v4": "deepseek-v4",
}
WITHOUT_GRAMMAR = ("internlm",)  # Nothing can hold a call to their format.


def for_tools(model: Model) -> str | None:
    return TOOL_PARSERS_BY_TYPE.get(model.text_type) or TOOL_PARSERS.get(model.tool_format or "")


def for_reasoning(model: Model, site: Site) -> str | None:
    """The name of the reasoning parser; None if the gateway must parse the reasoning."""
    markers = model.reasoning.markers
    if markers and markers.opener == "<think>" and common.suits_reasoning_parsers(model, site):
        return "default"
    return None


def uses_models_template(job: Job) -> bool:
    """False if the user gives a template, or if a vision model has none and needs lmdeploy's."""
    return bool(job.model.chat_template or not job.model.vision) and not job.arguments.has("--chat-template")
