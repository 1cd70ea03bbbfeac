"""Builds vLLM's own configs, layers and models on a pretended card. Runs in its environment."""

import contextlib
import json
import os
import re
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from pretended_card import AllOnes, CudaIsMeta
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_on_a_card import IS_NEWEST, Launched

HOST = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "max_position_embeddings": 256,
}
PREFIX = "model.layers.0.mlp"
EXPERTS = {
    "experts": {},
    "ungated experts": {"activation": "relu2_no_mul", "is_act_and_mul": False},
    "gelu experts": {"activation": "gelu"},
    "gpt-oss experts": {"activation": "swigluoai", "has_bias": True},
}


def _engine_config(arguments):
    # It would start a Python for each architecture.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        return arguments.create_engine_config()


def config_of(document, **arguments):
    """Its config for a model that has this config.json."""
    folder = Path(os.environ["STOKER_HOME"], "model")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(document))
    _write_packed_header(folder / "model.safetensors")
    return _engine_config(
        AsyncEngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, **arguments)
    )


def _write_packed_header(file):
    """Some methods quantise only the layers that the checkpoint holds as integers."""
    names = (
        "gate_proj",
        "up_proj",
        "down_proj",
        "experts.0.gate_proj",
        "experts.0.up_proj",
        "experts.0.down_proj",
    )
    empty = {"dtype": "I32", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({f"{PREFIX}.{name}.qweight": empty for name in names}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header)


@cache
def _parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    made = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(made.add_subparsers(dest="subparser"))
    return made


def config_of_command(command):
    options = _parser().parse_args([*command[3:], "--skip-tokenizer-init", "--enforce-eager"])
    options.model = options.tokenizer = options.model_tag  # Only a start writes the tokenizer's folder.
    return _engine_config(AsyncEngineArgs.from_cli_args(options))


@cache
def _group(size):
    inner = mock.Mock(size=lambda: size, rank=lambda: 0)
    ends = {"is_first_rank": True, "is_last_rank": True}
    return mock.Mock(world_size=size, rank=0, rank_in_group=0, device_group=inner, **ends)


@contextlib.contextmanager
def first_worker(config, devices):
    """As in the first of so many tensor-parallel workers, with every pipeline stage's layers."""
    for name in ("_DP", "_DCP", "_PCP", "_PP"):
        setattr(parallel_state, name, _group(1))
    for name in ("_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, _group(devices))
    config.parallel_config.tensor_parallel_size = devices
    config.compilation_config.static_forward_context.clear()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        CudaIsMeta(),
        AllOnes(),
        torch.no_grad(),
    ):
        yield


def run_layer(layer):
    """Prepares a quantised layer's weights, runs it if it is linear, and returns the name of its kernel."""
    if "deepgemm" in kernel_name(layer).lower().replace("_", ""):  # That hollow package prepares the weights.
        return kernel_name(layer)
    method = layer.quant_method
    method.process_weights_after_loading(layer)
    is_bitsandbytes = "BitsAndBytes" in type(method).__name__  # Only its loader makes its scales.
    if isinstance(layer, linear.LinearBase) and not is_bitsandbytes:
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        with contextlib.suppress(Launched):
            method.apply(layer, torch.empty(4, inputs), None)
    return kernel_name(layer)


def kernel_name(layer):
    owners = [layer.quant_method, getattr(layer, "scheme", None)]
    for owner in owners:  # Some hand their work to a further method.
        inner = vars(owner).values() if owner is not None else ()
        owners += [value for value in inner if _is_part(value) and value not in owners]
    owners = [owner for owner in owners if owner is not None]
    for owner in owners:
        for name, value in vars(owner).items():
            if name.endswith("backend") and hasattr(value, "name") and value.name != "NONE":
                return value.name
    kernels = [owner for owner in owners if type(owner).__name__.endswith("Kernel")]
    return type(kernels[0] if kernels else owners[-1]).__name__


def _is_part(value):
    return type(value).__name__.endswith(("Kernel", "Method", "LinearOp", "Scheme"))


def build_layer(config, kind, devices, outputs, inputs):
    """One layer of this whole shape. For experts, that of their last matrix."""
    given = {"quant_config": config.quant_config}
    if kind == "rows":
        return linear.RowParallelLinear(inputs, outputs, False, prefix=f"{PREFIX}.down_proj", **given)
    if kind == "columns":
        return linear.ColumnParallelLinear(inputs, outputs, False, prefix=f"{PREFIX}.up_proj", **given)
    if kind == "parts":
        sizes = [outputs, 4096 * devices - outputs]
        return linear.MergedColumnParallelLinear(
            inputs, sizes, False, prefix=f"{PREFIX}.gate_up_proj", **given
        )
    given |= EXPERTS[kind]
    if IS_NEWEST:
        if given.pop("is_act_and_mul", None) is False:
            given["ckpt_names"] = ("up_proj", "down_proj", None)
        return fused_moe.FusedMoEFactory(
            2, 2, outputs, inputs, prefix=f"{PREFIX}.experts", **given
        ).routed_experts
    return fused_moe.FusedMoE(2, 2, outputs, inputs, prefix=f"{PREFIX}.experts", **given)


def build_model(config):
    """Its model class, with each quantised layer prepared and run. Returns the kernels that it chose."""
    chosen = set()
    with first_worker(config, config.parallel_config.tensor_parallel_size):
        init_workspace_manager(torch.device("meta"))
        seen = set()
        for name, layer in initialize_model(config).named_modules():
            if hasattr(layer, "attn_backend") and hasattr(layer, "impl"):
                chosen.add(layer.attn_backend.get_name())
                chosen.add(f"{getattr(layer, 'kv_cache_dtype', 'auto')} cache")
            if type(layer).__name__ == "SparseAttnIndexer":  # Only a forward pass would show this need.
                assert is_deep_gemm_supported(), "its indexer needs DeepGEMM"
            method = getattr(layer, "quant_method", None)
            is_product = (
                isinstance(layer, linear.LinearBase) or hasattr(layer, "w13_weight") or "MoE" in str(method)
            )
            likeness = (re.sub(r"\d+", "", name), type(method))
            if method and is_product and likeness not in seen:
                seen.add(likeness)
                chosen.add(kernel_name(layer) if "Unquantized" in str(method) else run_layer(layer))
    return sorted(chosen)
