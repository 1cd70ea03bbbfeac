"""Configs of EAGLE-3 and DFlash drafters, in each layout in which they are published."""

import json

from support.models import write_safetensors

LAYOUTS = ("eagle3", "eagle3-llama", "eagle3-nested", "eagle3-speculators", "dflash", "dflash-speculators")
SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size head_dim".split()


def drafter_config(layout, model):
    """For a model with this config."""
    layers = model["num_hidden_layers"]
    sizes = {key: model[key] for key in SIZES if key in model}
    sizes |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
    dtype = {"torch_dtype": model["torch_dtype"], "tie_word_embeddings": False}
    fewer = {"draft_vocab_size": model["vocab_size"] // 4}
    eagle = sizes | {"model_type": "llama", "num_hidden_layers": 1}
    dflash = sizes | {"model_type": "qwen3", "num_hidden_layers": 2, "layer_types": 2 * ["full_attention"]}
    dflash.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])

    def speculators(kind, name, tokens, own):
        proposal = {"proposal_type": "greedy", "speculative_tokens": tokens}
        verifier = {"name_or_path": "org/model", "architectures": model["architectures"]}
        return fewer | {
            "architectures": [name],
            "auto_map": {"": "config.SpeculatorConfig"},
            "speculators_model_type": kind,
            "speculators_config": {"algorithm": kind, "proposal_methods": [proposal], "verifier": verifier},
            "target_hidden_size": None,
            "transformer_layer_config": own,
        }

    read = [1, layers // 2, layers - 1]
    configs = {
        "eagle3": eagle | fewer | {"architectures": ["LlamaForCausalLMEagle3"]},
        "eagle3-llama": eagle | fewer | {"architectures": ["LlamaForCausalLM"]},
        "eagle3-nested": eagle
        | {"architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": model["vocab_size"]}
        | {"eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": read}},
        "eagle3-speculators": speculators("eagle3", "Eagle3Speculator", 4, eagle)
        | {"norm_before_residual": True},
        "dflash": dflash
        | {"architectures": ["DFlashDraftModel"], "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
        | {"block_size": 16, "num_target_layers": layers}
        | {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [layer - 1 for layer in read]}},
        "dflash-speculators": speculators("dflash", "DFlashDraftModel", 7, dflash)
        | {"block_size": 8, "mask_token_id": 5, "aux_hidden_state_layer_ids": read},
    }
    return configs[layout] | dtype


def drafter_shapes(layout, config):
    """Its tensors, without the tables between the two vocabularies."""
    own = config.get("transformer_layer_config", config)
    hidden, wide, heads = own["hidden_size"], own["intermediate_size"], own["num_attention_heads"]
    head = own.get("head_dim", hidden // heads)
    keys = head * own.get("num_key_value_heads", heads)
    is_eagle = layout.startswith("eagle3")
    read = 2 * hidden if is_eagle else hidden  # EAGLE-3 reads the embedding beside the hidden state.
    layer = {"self_attn.q_proj": [heads * head, read], "self_attn.o_proj": [hidden, heads * head]}
    layer |= {"self_attn.k_proj": [keys, read], "self_attn.v_proj": [keys, read]}
    layer |= {"mlp.gate_proj": [wide, hidden], "mlp.up_proj": [wide, hidden], "mlp.down_proj": [hidden, wide]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {"fc": [hidden, 3 * hidden], "norm": [hidden]}
    prefixes = [f"layers.{number}" for number in range(own["num_hidden_layers"])]
    if is_eagle:
        layer["hidden_norm"] = [hidden]
        prefixes = prefixes if "speculators" in layout else ["midlayer"]
    else:
        layer |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
        shapes["hidden_norm"] = [hidden]
    if "draft_vocab_size" in config:
        shapes["lm_head"] = [config["draft_vocab_size"], hidden]
    if "speculators" in layout:
        shapes["embed_tokens"] = [own["vocab_size"], hidden]
    shapes |= {f"{prefix}.{name}": shape for prefix in prefixes for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_drafter(folder, layout, model, **changes):
    """With weights that are a hole in a sparse file."""
    config = drafter_config(layout, model)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    tensors = {name: ("BF16", shape) for name, shape in drafter_shapes(layout, config).items()}
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
