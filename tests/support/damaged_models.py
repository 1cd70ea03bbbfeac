"""Damages a tiny model in the ways that reports show, and loads it with the real libraries. Runs with torch."""

import json
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"
NORM = "model.layers.1.input_layernorm.weight"
DOWN = "model.layers.0.mlp.down_proj"


def make(tokenizer, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=49152, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(tokenizer, name), Path(folder, name))


def _tensors(folder, change):
    tensors = load_file(folder / WEIGHTS)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def _bytes(path, change):
    path.write_bytes(change(path.read_bytes()))


def _config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def _lose_a_shard(folder):
    names = dict.fromkeys(load_file(folder / WEIGHTS), "model-00001-of-00002.safetensors")
    (folder / WEIGHTS).rename(folder / "model-00001-of-00002.safetensors")
    index = {"metadata": {}, "weight_map": names | {"lm_head.weight": "model-00002-of-00002.safetensors"}}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))


DAMAGE = {
    "cut short": lambda folder: _bytes(folder / WEIGHTS, lambda data: data[:-100]),
    "a web page": lambda folder: (folder / WEIGHTS).write_text("<!DOCTYPE html>" * 10),
    "a lost shard": _lose_a_shard,
    "a lost tensor": lambda folder: _tensors(folder, lambda tensors: tensors.pop(NORM)),
    "a further tensor": lambda folder: _tensors(
        folder, lambda tensors: tensors.update({"v_head.weight": torch.ones(2)})
    ),
    "packed tensors": lambda folder: _tensors(
        folder, lambda tensors: tensors.update({f"{DOWN}.g_idx": torch.ones(64, dtype=torch.int32)})
    ),
    "another width": lambda folder: _config(folder, intermediate_size=128),
    "a config that is cut": lambda folder: _bytes(folder / "config.json", lambda data: data[:50]),
    "a text for a number": lambda folder: _config(folder, hidden_size="64"),
    "a tokenizer that is cut": lambda folder: _bytes(folder / "tokenizer.json", lambda data: data[:5000]),
}


def damage(source, folder, kind):
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    Path(folder).chmod(0o755)
    DAMAGE[kind](Path(folder))


def transformers_logs(source, folder, kinds):
    logs = {}
    for kind in kinds:
        damage(source, copy := Path(folder, kind), kind)
        try:
            transformers.AutoTokenizer.from_pretrained(copy)
            transformers.AutoModelForCausalLM.from_pretrained(copy)
            logs[kind] = ""
        except Exception:
            logs[kind] = traceback.format_exc()
    return logs


def converter_log(source, folder, kind, tree):
    damage(source, folder, kind)
    command = [
        sys.executable,
        Path(tree, "convert_hf_to_gguf.py"),
        folder,
        "--outfile",
        Path(folder, "out.gguf"),
    ]
    return subprocess.run(command, capture_output=True, text=True).stderr


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
