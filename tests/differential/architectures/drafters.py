"""Saves a miniature and a drafter for it as a GGUF repository, both written by llama.cpp's own converter.

Run it with the transformers engine's Python: drafters.py SMOLLM OUT SOURCE_TREE METHOD [unmerged]
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import miniatures
import references
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN = 256
FAMILIES = {"heads": "qwen3_5_text", "assistant": "gemma4_text", "eagle3": "qwen3", "dflash": "qwen3"}


def convert(source, file, target=None, **switches):
    upstream = importlib.import_module("conversion")
    config = upstream.ModelBase.load_hparams(source, False)
    base = upstream.get_model_class(upstream.get_model_architecture(config, upstream.ModelType.TEXT))
    converter = type("Converter", (base,), {"model_arch": base.model_arch, **switches})
    file.parent.mkdir(parents=True, exist_ok=True)
    float32 = importlib.import_module("gguf").LlamaFileType.ALL_F32
    converter(source, float32, file, target_model_dir=target).write()


def save(weights, config, folder):
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def last_layer(weights, prefix):
    return {prefix + name.partition("layers.3.")[2]: weights[name] for name in weights if "layers.3." in name}


def heads(weights, config, folder):
    head = last_layer(weights, "layers.0.") | {"fc.weight": torch.eye(HIDDEN, 2 * HIDDEN)}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = torch.zeros(HIDDEN)
    save(
        weights | {f"mtp.{name}": head[name] for name in head}, config | {"mtp_num_hidden_layers": 1}, folder
    )


def assistant(_, config, folder):
    text = config | {"hidden_size": 64, "num_kv_shared_layers": 4}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    del text["architectures"]
    own = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=HIDDEN)
    transformers.Gemma4AssistantForCausalLM(own).save_pretrained(folder)


def eagle3(weights, config, folder):
    layer = {name: values for name, values in last_layer(weights, "midlayer.").items() if "_norm" not in name}
    for name in [
        name for name in layer if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        layer[name] = layer[name].repeat(1, 2)  # It reads the embedding and the hidden state.
    layer["midlayer.hidden_norm.weight"] = layer["norm.weight"] = torch.ones(HIDDEN)
    own = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    own |= {"draft_vocab_size": config["vocab_size"], "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    save(layer | {"fc.weight": torch.eye(HIDDEN, 3 * HIDDEN)}, config | own, folder)


def dflash(weights, config, folder):
    layer = last_layer(weights, "layers.0.") | {"fc.weight": torch.eye(HIDDEN, 2 * HIDDEN)}
    layer["hidden_norm.weight"] = layer["norm.weight"] = torch.ones(HIDDEN)
    own = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 1}
    own["dflash_config"] = {"mask_token_id": 5, "block_size": 8, "target_layer_ids": [0, 2]}
    save(layer, config | own, folder)


def main(smollm, out, tree, method, layout=None):
    torch.set_num_threads(1)
    sys.dont_write_bytecode = True  # The source tree is checked against its list of files.
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    family = FAMILIES[method]
    with tempfile.TemporaryDirectory() as scratch:
        target, drafter = Path(scratch, "target"), Path(scratch, "drafter")
        target.mkdir()
        is_gemma = method == "assistant"
        vocabulary = (
            references.save_pieces(target) if is_gemma else references.save_byte_pairs(Path(smollm), target)
        )
        shutil.copytree(target, drafter)
        config = miniatures.whole_config(family, miniatures.text_config(f"{family}+wide", vocabulary))
        miniatures.save(miniatures.build(config), config, target)
        globals()[method](load_file(target / "model.safetensors"), config, drafter)
        as_older_builds_read = {"_SHARED_INPUT_MERGES": ()} if layout == "unmerged" else {}
        convert(target, Path(out, "tiny-F32.gguf"), no_mtp=method == "heads", **as_older_builds_read)
        convert(drafter, Path(out, "extra/small-F32.gguf"), target, mtp_only=method == "heads")


if __name__ == "__main__":
    main(*sys.argv[1:])
