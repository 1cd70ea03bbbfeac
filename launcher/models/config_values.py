"""Reads a config's numbers, in any of the spellings that are in use."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from launcher.errors import StokerError
from launcher.models.families import family

CONTEXT_SPELLINGS = """
    max_position_embeddings n_positions seq_length max_seq_len max_sequence_length model_max_length
""".split()
INTERMEDIATE_SPELLINGS = """
    intermediate_size ffn_dim ffn_hidden_size n_inner d_ff decoder_ffn_dim hidden_dim
""".split()
SPELLINGS: dict[str, Sequence[str]] = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads"),
    "head_size": ("head_dim", "attention_head_dim", "kv_channels", "d_kv"),
    "intermediate": INTERMEDIATE_SPELLINGS,
    "vocabulary": ("padded_vocab_size", "vocab_size"),
    "experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "active_experts": ("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k"),
    "context": CONTEXT_SPELLINGS,
    "window": ("sliding_window", "sliding_window_size"),
    "state_size": ("mamba_d_state", "ssm_state_size", "state_size", "mamba_state_dim"),
    "state_heads": ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"),
    "state_groups": ("mamba_n_groups", "mamba_ngroups", "n_groups", "mamba_num_groups"),
    "convolution": ("mamba_d_conv", "conv_kernel", "conv_L_cache"),
    "expansion": ("mamba_expand", "expand"),
}


class ConfigValues:
    """A config.json, with the defaults of its model type for the keys that it leaves out."""

    def __init__(self, text: Mapping[str, Any]) -> None:
        attention = text.get("attn_config")
        self.stated = {**(attention if isinstance(attention, dict) else {}), **text}
        defaults = family(str(text.get("model_type"))).defaults
        self._defaults = {key: value for key, value in defaults.items() if key not in self.stated}

    def get(self, key: str) -> Any:
        return self.stated.get(key, self._defaults.get(key))

    def number(self, meaning: str) -> int:
        """Read a number by its key in SPELLINGS, or its own. 0 if absent; the largest, of a list."""
        keys = SPELLINGS.get(meaning, (meaning,))
        for table, key in product((self.stated, self._defaults), keys):
            value = table.get(key)
            numbers = as_list(value)
            if not numbers:
                continue
            if not all(isinstance(number, int | float) and abs(number) < 2**40 for number in numbers):
                message = f"config.json has {value!r} for {key}, where a number belongs."
                raise StokerError("config-invalid", message)
            return max(0, int(max(numbers)))
        return 0


def as_list(value: Any) -> list[Any]:
    """The values of a key that may hold a list, a single value, or nothing."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]
