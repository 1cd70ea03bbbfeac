"""A question with one right answer, for tiny models that are taught on the spot: go on with digits that repeat.

Each digit of the answer stands far back in the prompt, so it takes working attention, positions and cache.
"""

import random

DISTANCE = 130  # more than the largest block of an engine's cache
REPLY_TOKENS = 32
QUESTIONS = 8
CONTEXT = 512
LONGEST = DISTANCE + QUESTIONS + REPLY_TOKENS

_TINY = {
    "dtype": "float16",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": CONTEXT,
}
CONFIGS = {
    "tiny-llama": {**_TINY, "model_type": "llama", "num_key_value_heads": 1, "intermediate_size": 256},
    "tiny-opt": {**_TINY, "model_type": "opt", "ffn_dim": 256, "init_std": 0.06},
}


def questions():
    """Prompts of different lengths, each with its answer."""
    dice = random.Random(0)
    prompts = ["".join(dice.choices("0123456789", k=DISTANCE + extra)) for extra in range(QUESTIONS)]
    return {prompt: prompt[-DISTANCE:][:REPLY_TOKENS] for prompt in prompts}
