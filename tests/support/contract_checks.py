"""Hands what we generate to the real engines' own parsers and config classes. Runs in their environments."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.append(str(Path(__file__).parents[2]))

from launcher.workers.importing import import_worker

SAMPLE = "Grüße, 世界!"


def fake_card(capability):
    import torch

    card = SimpleNamespace(major=capability[0], minor=capability[1])
    return mock.patch.multiple(
        torch.cuda, current_device=lambda: 0, get_device_properties=lambda *_: card
    ), mock.patch.object(torch.version, "cuda", "12.8")


def lmdeploy_parses(command):
    server = importlib.import_module("lmdeploy.serve.openai.api_server")
    with (
        mock.patch.object(server, "serve") as serve,
        mock.patch.dict("os.environ", STOKER_ENGINE_KEY="secret", STOKER_END_TOKENS="[]"),
    ):
        import_worker(command[2]).main(command[3:])
    given = serve.call_args.kwargs
    config = given["backend_config"]
    sizes = {
        key: getattr(config, key) for key in ("dtype", "session_len", "num_gpu_blocks", "block_size", "tp")
    }
    return {
        "class": type(config).__name__,
        **sizes,
        **{key: given[key] for key in ("server_name", "api_keys", "tool_call_parser", "reasoning_parser")},
    }


def harmony():
    library = importlib.import_module("openai_harmony")
    return library.load_harmony_encoding(library.HarmonyEncodingName.HARMONY_GPT_OSS)


def write_harmony_tokenizer(folder):
    """Spells the tokens as transformers' own converter does. Returns those of a sample."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    encoding, spelling = harmony(), bytes_to_unicode()
    words = ("".join(spelling[byte] for byte in encoding._inner.decode_bytes([id])) for id in range(199998))
    vocabulary = {word: id for id, word in enumerate(words)}
    Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary}}))
    return encoding.encode(SAMPLE)


def harmony_encodes(cache):
    """With a proxy that nothing listens on, so that it cannot download."""
    with mock.patch.dict("os.environ", TIKTOKEN_RS_CACHE_DIR=cache, HTTPS_PROXY="http://127.0.0.1:1"):
        return harmony().encode(SAMPLE)


def lmdeploy_dtype(folder, dtype, capability):
    from lmdeploy.pytorch.config import ModelConfig

    cuda, version = fake_card(capability)
    with cuda, version:
        return str(ModelConfig.from_pretrained(folder, dtype=dtype, device_type="cuda").dtype)


def lmdeploy_accepts(configs):
    from lmdeploy.pytorch.config import QuantizationConfig
    from lmdeploy.pytorch.models.module_map import MODULE_MAP
    from lmdeploy.pytorch.models.patch import _get_model_class

    def accepts(config):
        with (
            mock.patch("lmdeploy.pytorch.models.patch._class_from_qualname"),
            mock.patch("lmdeploy.pytorch.models.patch._find_rewrite_module_qualname", create=True),
        ):
            try:
                _get_model_class(SimpleNamespace(**config), MODULE_MAP)
                QuantizationConfig.from_config(SimpleNamespace(**config))
            except (RuntimeError, TypeError, ValueError):
                return False
        return True

    return list(map(accepts, configs))


def mii_parses(command):
    worker = import_worker(command[2])
    limits = worker.model_config(worker.parse(command[3:])).inference_engine_config.state_manager
    return {
        "mode": limits.memory_config.mode,
        "blocks": limits.memory_config.size,
        "context": limits.max_context,
        "atoms": limits.max_ragged_sequence_count,
    }


def mii_accepts(folders):
    from deepspeed.inference.v2 import RaggedInferenceEngineConfig, engine_factory

    def accepts(folder):
        with (
            mock.patch.object(engine_factory, "InferenceEngineV2"),
            mock.patch("builtins.input", return_value="n"),
        ):
            try:
                engine_factory.build_hf_engine(folder, RaggedInferenceEngineConfig())
            except (ValueError, OSError):
                return False
        return True

    return list(map(accepts, folders))


if __name__ == "__main__":
    print("\n" + json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
