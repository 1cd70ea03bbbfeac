"""Print launcher/models/architectures.json: what the pinned transformers knows natively.

Run it with the engine's Python after changing that pin.
"""

import inspect
import json

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

# Configs leave these out when they equal the class's default.
KEYS = """
num_hidden_layers n_layer n_layers num_layers hidden_size n_embd d_model intermediate_size vocab_size
num_attention_heads n_head n_heads num_heads num_key_value_heads head_dim multi_query max_position_embeddings
n_positions max_seq_len kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim num_kv_shared_layers
attn_layer_period attn_layer_offset sliding_window attention_chunk_size num_experts_per_tok
linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
mamba_d_state mamba_d_conv mamba_expand mamba_n_groups mamba_n_heads state_size conv_kernel expand n_groups"""
CLASSES = {
    "text": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def defaults(config_class):
    parameters = inspect.signature(config_class.__init__).parameters
    found = {key: parameters[key].default for key in KEYS.split() if key in parameters}
    return {key: value for key, value in found.items() if isinstance(value, int) and value}


def main():
    table = {}
    for model_type in set().union(*CLASSES.values()):
        config_class = CONFIG_MAPPING[model_type]
        entry = table.setdefault(model_type, {})
        entry |= {kind: names[model_type] for kind, names in CLASSES.items() if model_type in names}
        entry["defaults"] = defaults(config_class)
        nested = config_class.sub_configs.get("text_config")
        if nested_type := getattr(nested, "model_type", None):
            entry["text_type"] = nested_type
            table.setdefault(nested_type, {})["defaults"] = defaults(nested)
    rows = (f"{json.dumps(name)}: {json.dumps(table[name], sort_keys=True)}" for name in sorted(table))
    print("{\n" + ",\n".join(rows) + "\n}")


if __name__ == "__main__":
    main()
