"""Which of vLLM's parsers read a model's tool calls and its reasoning."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json

from launcher.backend import Job, Model, Site, parse_version

from .. import common
from . import prompts, releases

# These families' templates have no marker of their own, or vLLM lays their chats out in Python.
TOOL_PARSERS_BY_TYPE = {
    "gpt_oss": "openai",
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "kimi_k3": "kimi_k3",
    "ernie4_5_moe": "ernie45",
    "hunyuan_v1_dense": "hunyuan_a13b",
    "hunyuan_v1_moe": "hunyuan_a13b",
    "internlm2": "internlm",
    "jamba": "jamba",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2",
    "llama4_text": "llama4_pythonic",
    "olmo3": "olmo3",
    "step3_text": "step3",
}
# The first parser whose markers are all in a chat template reads its calls.
TOOL_PARSERS_BY_MARKERS = {
    ("<|tools_prefix|>",): "apertus",
    ("｜DSML｜", "function_calls"): "deepseek_v32",
    ("｜DSML｜",): "deepseek_v4",
    ("<｜tool▁sep｜>", "```json"): "deepseek_v3",
    ("<｜tool▁sep｜>",): "deepseek_v31",
    ("<dots_function_call>",): "dots",
    ("<start_function_call>",): "functiongemma",
    ("<|tool_call>",): "gemma4",
    ("<|role_sep|>",): "gigachat3",
    ("<|start_of_role|>", "<|tool_call|>"): "granite",
    ("<tool_sep", "<arg_key"): "hy_v3",
    ("<|content_invoke_tool_json|>",): "inkling",
    ("<ifm|tool_call>",): "k2_horizon",
    ("<|tool_calls_section_begin|>",): "kimi_k2",
    ("<|open|>", "<|sep|>"): "kimi_k3",
    ("<|tool_call_start|>",): "lfm2",
    ("<|tool_list_start|>",): "lfm2",
    ("<longcat_tool_call>",): "longcat",
    ("<param name=",): "minicpm5",
    ("<minimax:tool_call>",): "minimax_m2",
    ("]<]minimax[>[",): "minimax_m3",
    ("<beginning_of_sentence>", "<tool_calls>"): "minimax",
    ("<tool_calls>[",): "hunyuan_a13b",
    ("<atem:invoke",): "muse",
    ("<|plamo:begin_tool_request",): "plamo3",
    ("<seed:tool_call>",): "seed_oss",
    ("<zyphra_tool_call>",): "zaya",
    ("<arg_key>",): "glm47",
}
TOOL_PARSERS_BY_FORMAT = {
    "hermes": "hermes",
    "qwen3-xml": "qwen3_coder",
    "llama3": "llama3_json",
    "mistral": "mistral",
}
REASONING_PARSERS = {"<seed:think>": "seed_oss", "<|channel>thought": "gemma4"}
# The gateway does not know these families' thinking markers. Each has a reasoning parser of the same name.
WITH_OWN_REASONING = ("hy_v3", "inkling", "k2_horizon", "kimi_k3", "minimax_m3", "muse", "plamo3")


def shows_tools(job: Job) -> bool:
    return job.model.shows_tools or prompts.has_own_renderer(job) or job.arguments.has("--chat-template")


def for_tools(job: Job) -> str | None:
    """The value of --tool-call-parser, or None if the release has none for this model."""
    model = job.model
    if not shows_tools(job):  # It would refuse to start with a parser whose markers the tokenizer lacks.
        return None
    name = _family_parser(model)
    release, _ = releases.choose(job)
    if name == "mistral" and release is releases.FOR_CUDA_12 and "[ARGS]" in (model.chat_template or ""):
        # It reads this newer format only with Mistral's own tokenizer.
        return name if prompts.has_mistral_files(model) else None
    return name if f"tool:{name}" in _registered(job) else None


def for_reasoning(job: Job, site: Site) -> str | None:
    """The value of --reasoning-parser. None: the gateway parses, or vLLM chooses, as for gpt-oss."""
    model = job.model
    reasoning = model.reasoning
    family = _family_parser(model)
    if family in WITH_OWN_REASONING and f"reasoning:{family}" in _registered(job):
        return family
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


def _family_parser(model: Model) -> str | None:
    """The template decides before the model type, since a fine-tune may have taken another family's."""
    template = model.chat_template or ""
    for markers, name in TOOL_PARSERS_BY_MARKERS.items():
        if all(marker in template for marker in markers):
            return name
    by_type = TOOL_PARSERS_BY_TYPE.get(model.text_type) or TOOL_PARSERS_BY_TYPE.get(model.model_type)
    if model.tool_format in ("hermes", "qwen3-xml") and by_type != "ernie45":  # It extends Hermes's format.
        by_type = None
    return by_type or TOOL_PARSERS_BY_FORMAT.get(model.tool_format or "")


def _registered(job: Job) -> frozenset[str]:
    """A user's own vLLM between the two releases is sure to have only what both have."""
    release, _ = releases.choose(job)
    names = common.architectures(f"{release.architectures}-parsers")
    named = job.named_environment
    if named and parse_version(named.packages.get("vllm", "")) < (0, 35):
        names &= common.architectures(f"{releases.FOR_CUDA_12.architectures}-parsers")
    return names
