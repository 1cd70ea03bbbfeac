"""What the transformers worker allocates besides weights, when it batches and when it does not."""

import math

from launcher.backend import MIB, Model, Setup

from .. import common
from .workers.sizes import WIDENED_VALUES

# These rescale every position by the longest sequence in a step, so one request would change another.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope", "su")
# Their attention is written out in plain torch, and holds a score for every pair of tokens.
WITH_PLAIN_ATTENTION = frozenset("bloom gemma2 gpt_neo gpt_oss mimo_v2_flash mpt vaultgemma xglm".split())
# The worker's trial batch would fail: their attention cannot be replaced, or does more than ours.
UNBATCHED = WITH_PLAIN_ATTENTION | set(
    "biogpt deepseek_v32 deepseek_v4 falcon glm_moe_dsa llama4_text stablelm".split()
)
# Encoders whose attention is one kernel. Any other is taken to hold its scores.
WITH_FUSED_ATTENTION = frozenset(
    "bert camembert distilbert electra eurobert modernbert nomic_bert roberta xlm-roberta".split()
)
SCORE_BYTES = 14  # for each head and each pair of tokens, in up to three copies
LARGEST_IMAGE_BLOCK = 1280  # tokens that attend both ways, and so make a chunk longer: Gemma 4's
TEXT_AND_REPLIES = 64 * MIB  # the tokenizer's work, and the requests that wait


def batches(model: Model) -> bool:
    shape = model.shape
    return (
        model.native
        and not model.vision
        and not model.is_encoder_decoder
        and not shape.hybrid
        and shape.rope_scaling not in LENGTH_DEPENDENT_ROPE
        and model.text_type not in UNBATCHED
    )


def reads_in_chunks(model: Model) -> bool:
    """Whether a model that is not batched gives the same answers when its prompt is read in chunks."""
    known = common.architectures("transformers-chunks")
    is_known = model.model_type in known and model.text_type in known
    return model.native and is_known and model.shape.rope_scaling not in LENGTH_DEPENDENT_ROPE


def cache_bytes(model: Model, setup: Setup) -> int:
    """The bytes of KV cache on the device with the most layers."""
    shape = model.shape
    if batches(model):  # Every layer has every slot, even one that slides.
        whole = shape.expanded_kv_bytes_per_token // 2 * setup.cache_tokens * setup.value_bytes
    else:
        values = shape.expanded_kv_bytes_per_token // 2 * setup.context
        if model.native:
            windowed = (cache for cache in shape.caches if 0 < cache.window < setup.context)
            values -= sum(cache.values * (setup.context - cache.window) for cache in windowed)
        if model.is_encoder_decoder:  # The decoder keeps keys and values for the prompt too.
            decoder_layers = max(shape.layers, model.config.get("num_decoder_layers") or 0)
            values = 2 * values * decoder_layers // shape.layers
        values += sum(state.convolution_values for state in shape.states)
        whole = values * setup.value_bytes + 4 * sum(state.state_values for state in shape.states)
    return whole * _most_layers(model, setup) // shape.layers


def step_bytes(model: Model, setup: Setup, step_tokens: int | None) -> int:
    """The bytes of the largest forward pass: `step_tokens` of a prompt, or without those a whole one."""
    shape = model.shape
    # One layer's keys and values are copied, to move them or to add a token.
    copy = setup.context * max((cache.values for cache in shape.caches), default=0) * setup.value_bytes
    if step_tokens is None:
        return copy + setup.context * _bytes_per_prompt_token(model, setup)
    if not batches(model):
        return copy + _chunk_bytes(model, setup, step_tokens)
    tokens = max(step_tokens, setup.concurrency)
    groups = shape.heads // max(1, shape.kv_heads)
    is_widened = setup.device.kind == "cpu" and setup.dtype == "float16"  # Attention is then in float32.
    mask = step_tokens * setup.context * ((groups + 1) * (4 if is_widened else setup.value_bytes) + 3)
    if is_widened:
        values = copy // setup.value_bytes
        copy += 4 * min(values, max(WIDENED_VALUES, values // max(1, shape.kv_heads)))
    return copy + mask + 12 * tokens * _layer_values(model) + 16 * setup.concurrency * shape.vocabulary


def batch_bytes(model: Model, setup: Setup) -> int:
    """The bytes of the largest forward pass that embeds or reranks: a full batch or the longest input."""
    assert model.pooling is not None
    shape, tokens = model.shape, setup.largest_pass
    is_fused = model.text_type not in UNBATCHED if shape.caches else model.text_type in WITH_FUSED_ATTENTION
    per_pair = 2 + setup.value_bytes  # the mask
    if not (is_fused and model.native) or setup.device.kind in ("mps", "npu"):
        has_relative_terms = model.text_config.get("relative_attention")  # DeBERTa adds two more scores.
        pairs = tokens * setup.context
        per_pair += (SCORE_BYTES + (16 if has_relative_terms else 4)) * shape.heads
    elif shape.caches and not any(cache.window for cache in shape.caches):
        pairs = setup.batch_tokens * min(setup.context, setup.batch_tokens // 2)  # One input needs no mask.
    else:
        pairs = tokens * setup.context
    per_token = _layer_values(model) * setup.value_bytes + 8 * shape.hidden + _scan_bytes(model)
    dense = sum(8 * layer.inputs * layer.outputs for layer in model.pooling.dense)
    on_cpu = TEXT_AND_REPLIES if setup.device.kind == "cpu" else 0
    return tokens * per_token + pairs * per_pair + dense + on_cpu


def _most_layers(model: Model, setup: Setup) -> int:
    """The most layers on one device. Weights are spread evenly, so one without the embedding gets more."""
    shape, parameters = model.shape, model.weights.parameters
    embeddings = shape.vocabulary * shape.hidden * (2 if model.weights.has_output_layer else 1)
    in_layers = max(1, parameters - embeddings)
    return min(shape.layers, math.ceil(shape.layers * parameters / in_layers / setup.shares))


def _layer_values(model: Model) -> int:
    """What a feed-forward layer holds for each token."""
    shape = model.shape
    experts = shape.experts if model.text_type == "llama4_text" else shape.active_experts  # It runs them all.
    in_experts = experts * (3 * (shape.expert_intermediate or shape.intermediate) + 2 * shape.hidden)
    return max(3 * shape.intermediate, in_experts) + 6 * shape.hidden


def _chunk_bytes(model: Model, setup: Setup, step_tokens: int) -> int:
    """The bytes of the last chunk of the longest prompt, for a model that is not batched."""
    shape = model.shape
    has_blocks = model.vision and model.text_type.startswith("gemma")
    tokens = min(setup.context, step_tokens + (LARGEST_IMAGE_BLOCK if has_blocks else 0))
    per_pair = 3 + setup.value_bytes  # a mask for each kind of layer, and the one that the kernel takes
    if model.text_type in WITH_PLAIN_ATTENTION or setup.device.kind in ("mps", "npu"):
        per_pair += SCORE_BYTES * shape.heads
    per_token = _layer_values(model) * setup.value_bytes + _scan_bytes(model) + per_pair * setup.context
    # With a mask, a layer's keys and values are repeated for each head of its queries.
    widest = max((cache.values for cache in shape.caches), default=0)
    repeated = setup.context * widest * shape.heads // max(1, shape.kv_heads)
    # A sliding layer keeps a whole chunk beside its window.
    beside_windows = step_tokens * sum(cache.values for cache in shape.caches if cache.window)
    return tokens * per_token + (repeated + beside_windows) * setup.value_bytes


def _bytes_per_prompt_token(model: Model, setup: Setup) -> int:
    shape = model.shape
    layer = _layer_values(model) * setup.value_bytes
    if not model.native:
        return layer + 4 * shape.vocabulary  # Old code computes the logits of every token.
    has_mask = model.text_type in UNBATCHED or any(0 < c.window < setup.context for c in shape.caches)
    per_pair = 2 + setup.value_bytes if has_mask else 0
    if model.text_type in WITH_PLAIN_ATTENTION or model.is_encoder_decoder:
        per_pair += SCORE_BYTES * shape.heads
    return layer + per_pair * setup.context + _scan_bytes(model)


def _scan_bytes(model: Model) -> int:
    """The bytes that a recurrent layer needs for each token of a prompt. The factors are measured."""
    if not model.shape.states:
        return 0
    state = model.shape.states[0]
    if not state.heads:
        return 28 * state.state_values  # Mamba 1 keeps several states for each token.
    return max(11 * state.convolution_values, 8192 * state.heads)  # a delta rule; Mamba 2
