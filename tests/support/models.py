"""Model folders of any size, whose weights are a hole in a sparse file."""

import hashlib
import json
import math
import os
import random
import struct
from pathlib import Path

WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U32": 4, "I8": 1, "U8": 1, "F8_E4M3": 1}
TINY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "float32",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "max_position_embeddings": 8192,
    "transformers_version": "4.44.0",
}
BERT = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}
SEVEN_B = {
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
EIGHT_B = {
    **SEVEN_B,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
SEVENTY_B = {
    **EIGHT_B,
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
OPT_1_3B = {
    **SEVEN_B,
    "model_type": "opt",
    "architectures": ["OPTForCausalLM"],
    "torch_dtype": "float16",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 5461,
    "vocab_size": 50272,
    "max_position_embeddings": 2048,
}


def write_safetensors(path, tensors, data=b""):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + data)
        file.truncate(8 + len(text) + end)


def tensors_of(config):
    text = config.get("llm_config") or config.get("text_config") or config
    dtype = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}[config["torch_dtype"]]
    hidden, wide, heads = text["hidden_size"], text["intermediate_size"], text["num_attention_heads"]
    keys = hidden // heads * text.get("num_key_value_heads", heads)
    tensors = {"embed_tokens.weight": (dtype, [text["vocab_size"], hidden])}
    bits = config.get("quantization_config", {}).get("bits")
    for layer in range(text["num_hidden_layers"]):
        for name, rows in (("attention", 2 * hidden + 2 * keys), ("mlp", 3 * wide)):
            if bits:
                tensors[f"layers.{layer}.{name}.qweight"] = ("I32", [rows, hidden * bits // 32])
                tensors[f"layers.{layer}.{name}.scales"] = ("F16", [rows, hidden // 128])
            else:
                tensors[f"layers.{layer}.{name}.weight"] = (dtype, [rows, hidden])
    return tensors


def write_model(folder, chat_template="{{ messages }}", **changes):
    config = {**TINY, **changes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat_template}))
    write_safetensors(folder / "model.safetensors", tensors_of(config))
    return folder


def write_embedder(folder, modules=("Pooling", "Normalize"), files=(), **changes):
    """An encoder as sentence-transformers saves it. `files` adds JSON files by their paths, or replaces them."""
    write_model(folder, **{**BERT, **changes})
    listed = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", *modules))
    ]
    usual = {"modules.json": listed, "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
    for name, document in (usual | dict(files)).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return folder


def write_reranker(folder, **changes):
    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return write_model(folder, **{**BERT, **head, **changes})


def write_adapter(folder, base, layers=2, hidden=64, saved=None, **changes):
    """Of the `attention` modules that write_model makes."""
    folder.mkdir(exist_ok=True)
    config = {
        "peft_type": "LORA",
        "r": 8,
        "target_modules": ["attention"],
        "base_model_name_or_path": str(base),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    shapes = dict(saved or {})
    for module in (f"model.layers.{layer}.attention" for layer in range(layers)):
        shapes |= {f"{module}.lora_A.weight": [8, hidden], f"{module}.lora_B.weight": [4 * hidden, 8]}
    tensors = {f"base_model.model.{name}": ("F32", shape) for name, shape in shapes.items()}
    write_safetensors(folder / "adapter_model.safetensors", tensors)
    return folder


def with_prediction_head(folder):
    config = json.loads((folder / "config.json").read_text())
    head = {"mtp.layers.0.mlp.weight": ("BF16", [config["intermediate_size"], config["hidden_size"]])}
    write_safetensors(folder / "model.safetensors", tensors_of(config) | head)
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return folder


def write_thinking_model(folder, **changes):
    """It calls tools, and thinks only if it is told to."""
    template = "{{ messages }}{# <tool_call> #}{{ '<think>' if enable_thinking else '</think>' }}"
    write_model(folder, **{**changes, "chat_template": template})
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 5, "content": "</think>"}]}))
    return folder


def with_random_weights(folder, mebibytes):
    """Fills the hole, so that each lost or misplaced byte shows."""
    values = int(mebibytes * 2**18)
    data = random.Random(0).randbytes(2**20 + 1) * (int(mebibytes) + 1)
    write_safetensors(folder / "model.safetensors", {"weight": ("F32", [values])}, data[: 4 * values])
    return folder


def overwrite(path, start, data, keep_time=False):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(data)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_gguf(path, gibibytes, **changes):
    """A 16-bit GGUF file of this size, with one tensor."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    def typed(value):
        if isinstance(value, list):
            return struct.pack(f"<IIQ{len(value)}I", 9, 4, len(value), *value)
        if isinstance(value, float):
            return struct.pack("<If", 6, value)
        return struct.pack("<I", 8) + text(value) if isinstance(value, str) else struct.pack("<II", 4, value)

    numbers = {
        "block_count": 32,
        "embedding_length": 4096,
        "attention.head_count": 32,
        "context_length": 8192,
    }
    numbers = {f"llama.{key}": value for key, value in {**numbers, **changes}.items()} | {
        "general.file_type": 1
    }
    values = int(gibibytes * 2**29)
    header = b"GGUF" + struct.pack("<IQQ", 3, 1, len(numbers) + 1)
    header += text("general.architecture") + typed("llama")
    header += b"".join(text(key) + typed(value) for key, value in numbers.items())
    header += text("weight") + struct.pack("<IQIQ", 1, values, 1, 0)
    with open(path, "wb") as file:
        file.truncate(file.write(header) + 2 * values)
    return path


def fingerprint(folder):
    """Changes if any file is written to, added or removed. Large files count by their time and size."""
    return {
        path.name: (
            path.stat().st_mtime_ns,
            path.stat().st_size,
            path.stat().st_size < 10**7 and hashlib.md5(path.read_bytes()).digest(),
        )
        for path in Path(folder).iterdir()
    }
