"""Saves small models and converts them with upstream's converter, all in one process of the engine's Python.

Arguments: the source tree, the folder to fill, the configs as JSON, and the classes whose GGUF name is wanted.
"""

import json
import sys
from pathlib import Path

tree, out, configs, *classes = sys.argv[1:]
sys.dont_write_bytecode = True
sys.path[:0] = [tree, f"{tree}/gguf-py", str(Path(__file__).parents[2] / "backends/llamacpp")]

import gguf  # noqa: E402
import torch  # noqa: E402
from conversion import get_model_class  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402
from workers.gguf_generator import with_window  # noqa: E402

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_vocabulary(converter):
    """Each family's own tokenizer is large, and has no bearing on the cache."""
    converter.gguf_writer.add_tokenizer_model("llama")
    converter.gguf_writer.add_chat_template("{{ messages[0].content }}")
    converter.gguf_writer.add_token_list(TOKENS)
    converter.gguf_writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)


def convert(folder, config):
    # Gemma 3n is published with key weights in the layers that share a cache, and the engine expects them.
    unshared = {"num_kv_shared_layers": 0} if config["model_type"] == "gemma3n_text" else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | unshared, pad_token_id=0))
    model.save_pretrained(folder)
    # transformers renames the kinds of layers. Published configs have the old names.
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | config))
    tokenizer = {"model": {"vocab": {token: id for id, token in enumerate(TOKENS)}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text("{}")
    converter = get_model_class(type(model).__name__)
    if config["model_type"] == "mistral":
        converter = with_window(converter, gguf)
    converter.set_vocab = write_vocabulary
    converter.no_mtp = converter.supports_mtp_export
    with torch.inference_mode():
        file = folder.with_name(f"{folder.name}.gguf")
        converter(folder, gguf.LlamaFileType.MOSTLY_F16, file, eager=True).write()


for name, config in json.loads(configs).items():
    convert(Path(out, name), config)
print(json.dumps({name: gguf.MODEL_ARCH_NAMES[get_model_class(name).model_arch] for name in classes}))
