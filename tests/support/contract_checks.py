"""Hands what we generate to the real engines' own parsers and config classes. Runs in their environments."""

import asyncio
import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock


def fake_card(capability):
    import torch

    card = SimpleNamespace(major=capability[0], minor=capability[1])
    return mock.patch.multiple(
        torch.cuda, current_device=lambda: 0, get_device_properties=lambda *_: card
    ), mock.patch.object(torch.version, "cuda", "12.8")


def lmdeploy_parses(command):
    server = importlib.import_module("lmdeploy.serve.openai.api_server")
    sys.path.insert(0, command[1] + "/..")
    with (
        mock.patch.object(server, "serve") as serve,
        mock.patch.dict("os.environ", STOKER_ENGINE_KEY="secret"),
    ):
        importlib.import_module("workers.lmdeploy_server").main(command[3:])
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


def lmdeploy_stops(command, folder, text, stop):
    """Its own request loop and tokenizer, over an engine that writes `text`, a token at a time."""
    from lmdeploy import GenerationConfig, PytorchEngineConfig, Tokenizer
    from lmdeploy.messages import EngineOutput, ResponseType
    from lmdeploy.serve.core.async_engine import AsyncEngine

    sys.path.insert(0, command[1] + "/..")
    importlib.import_module("workers.lmdeploy_server").honour_stop_strings()

    async def write(*_, **__):
        for token in Tokenizer(folder).encode(text):
            yield EngineOutput(ResponseType.SUCCESS, [token])

    handle = mock.AsyncMock(async_stream_infer=write)
    config = PytorchEngineConfig(max_batch_size=1, session_len=100)
    inner = mock.Mock(engine_config=config, create_instance=lambda: handle)

    async def ask():
        with mock.patch.object(AsyncEngine, "_build_pytorch", return_value=inner):
            engine = AsyncEngine(folder, backend="pytorch", backend_config=config)
        request = await engine.preprocess(None, 1, GenerationConfig(stop_words=[stop]), input_ids=[1, 2])
        return [output async for output in engine.generate(request, stream_response=True)]

    outputs = asyncio.run(ask())
    said = "".join(output.response for output in outputs)
    return [said, outputs[-1].finish_reason, handle.async_cancel.called]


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
    import inspect

    from deepspeed.inference.v2 import InferenceEngineV2
    from mii.modeling.models import load_model

    sys.path.insert(0, command[1] + "/..")
    worker = importlib.import_module("workers.mii_engine")
    limits = worker.model_config(worker.parse(command[3:])).inference_engine_config.state_manager
    calls = [
        list(inspect.signature(function).parameters)
        for function in (load_model, InferenceEngineV2.put, InferenceEngineV2.flush)
    ]
    return {
        "mode": limits.memory_config.mode,
        "blocks": limits.memory_config.size,
        "context": limits.max_context,
        "atoms": limits.max_ragged_sequence_count,
        "calls": calls,
    }


def mii_reads(command, folder):
    """Whether its own reader gives an output layer, before and after our worker has mended it."""
    from deepspeed.inference.v2.checkpoint import HuggingFaceCheckpointEngine

    def has_output_layer():
        return "lm_head.weight" in dict(HuggingFaceCheckpointEngine(folder).parameters())

    sys.path.insert(0, command[1] + "/..")
    before = has_output_layer()
    importlib.import_module("workers.mii_engine").supply_tied_output_layers()
    return [before, has_output_layer()]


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
