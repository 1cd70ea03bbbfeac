"""Keeps each request within the context, when the shared cache is larger."""

from launcher.backend import Job, Model, Setup

from .conversion.rope import original_context
from .install.binary import LlamaServer

PER_SLOT = "--kv-unified-per-slot"
# Builds that have this flag hold a request to the header's context length, which we can override.
CAPS_AT_HEADER = "--fit"
# These size a tensor by that length, or read something else from it.
NEEDS_ITS_OWN_LENGTH = ("gpt2", "starcoder", "mpt", "laguna", "glm-dsa")
CHANGES_THE_LENGTH = ("--override-kv", "--rope-scaling", "--rope-scale", "--rope-freq-scale")
# These choose their RoPE factors by the size of the cache, not of the request.
WITH_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")
# The architecture in the header that the converter writes, for each class.
CONVERTED_AS = {
    "cohere2": "Cohere2ForCausalLM",
    "command-r": "CohereForCausalLM",
    "deepseek2": "DeepseekV2ForCausalLM DeepseekV3ForCausalLM",
    "falcon": "FalconForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForCausalLM Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForCausalLM Gemma4ForConditionalGeneration",
    "glm4": "Glm4ForCausalLM",
    "glm4moe": "Glm4MoeForCausalLM",
    "gpt-oss": "GptOssForCausalLM",
    "gptneox": "GPTNeoXForCausalLM",
    "granite": "GraniteForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "internlm2": "InternLM2ForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "llama": "LlamaForCausalLM LlamaModel MistralForCausalLM MixtralForCausalLM VLlama3ForCausalLM",
    "llama4": "Llama4ForCausalLM Llama4ForConditionalGeneration",
    "olmo2": "Olmo2ForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "phi2": "PhiForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM Qwen2Model",
    "qwen2moe": "Qwen2MoeForCausalLM",
    "qwen2vl": "Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration",
    "qwen3": "Qwen3ForCausalLM Qwen3Model",
    "qwen3moe": "Qwen3MoeForCausalLM",
    "qwen3vl": "Qwen3VLForConditionalGeneration",
    "qwen3vlmoe": "Qwen3VLMoeForConditionalGeneration",
    "smollm3": "SmolLM3ForCausalLM",
    "stablelm": "StableLmForCausalLM",
    "starcoder2": "Starcoder2ForCausalLM",
}


def can_limit(job: Job, server: LlamaServer) -> bool:
    if _would_change_rope(job):
        return False
    return server.has_flag(PER_SLOT) or (server.has_flag(CAPS_AT_HEADER) and _length_key(job) is not None)


def limit_flags(job: Job, setup: Setup, server: LlamaServer) -> dict[str, object]:
    shape = job.model.shape
    key = _length_key(job)
    if job.model.pooling:  # The gateway sets the limit. A decoder's input must be shorter than the header's.
        if key and shape.caches and setup.context >= shape.context:
            return {"--override-kv": f"{key}=int:{setup.context + 1}"}
    elif server.has_flag(PER_SLOT):
        return {PER_SLOT: setup.context}
    elif key and setup.context < min(setup.cache_tokens, shape.context):
        return {"--override-kv": f"{key}=int:{setup.context}"}
    return {}


def _length_key(job: Job) -> str | None:
    """The header's key for the context length, if overriding it changes nothing else."""
    model = job.model
    name = gguf_architecture(model)
    # Scaled RoPE starts from that length, unless the header gives the original one.
    scales_from_it = model.shape.rope_scaling in ("yarn", "longrope") or name in WITH_LONG_ROPE
    if scales_from_it and not original_context(model):
        return None
    if name is None or name in NEEDS_ITS_OWN_LENGTH or job.arguments.has(*CHANGES_THE_LENGTH):
        return None
    return f"{name}.context_length"


def _would_change_rope(job: Job) -> bool:
    model = job.model
    # A converted model is kept within its original length, where llama.cpp agrees with transformers.
    asked = job.settings.context or (model.shape.context if model.weights.format == "gguf" else 0)
    return (
        model.text_type in WITH_LONG_ROPE and max(1, asked) <= original_context(model) < model.shape.context
    )


def gguf_architecture(model: Model) -> str | None:
    """The architecture in the model's GGUF header. None for a checkpoint that `CONVERTED_AS` lacks."""
    if model.weights.format == "gguf":
        return model.architecture
    # The converter goes by the language model's own class, if a vision model names one.
    own = next(iter(model.text_config.get("architectures") or ()), model.architecture)
    return next((name for name, classes in CONVERTED_AS.items() if own in classes.split()), None)
