"""Puts our commands and predictions before vLLM's own code. Runs in its environment, without a GPU."""

# ruff: noqa: E402

import importlib
import json
import math
import os
import sys
from functools import cache
from unittest import mock

# Nothing may be fetched, or written to the user's own cache.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "VLLM_CACHE_ROOT": os.environ["STOKER_HOME"],
    "VLLM_HOST_IP": "127.0.0.1",
}
sys.modules["kernels"] = None  # It shows through from the environment that lends its torch.
sys.modules["torchvision.transforms.v2"] = sys.modules["torchvision.transforms"] = (
    mock.Mock()
)  # None suits that torch.

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

IS_NEWEST = vllm.__version_tuple__ >= (0, 24)


class AsOnAGpu(CpuPlatform):
    """Builds layers without a GPU, and leaves blocks, states and scheduling as they are on one."""

    check_and_update_config = classmethod(lambda *_: None)
    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return AttentionBackendEnum[
            "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
        ].get_path()


vllm.platforms.current_platform = AsOnAGpu()


@cache
def parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    made = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(made.add_subparsers(dest="subparser"))
    return made


def parses(command):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    options = parser().parse_args(command[3:])
    options.chat_template = None  # Only a start writes that file.
    ServeSubcommand().validate(options)
    assert options.quantization in (None, *QUANTIZATION_METHODS)
    assert {options.attention_backend, options.mm_encoder_attn_backend} <= {
        None,
        *AttentionBackendEnum.__members__,
    }
    keys = ("host", "kv_cache_memory_bytes", "max_model_len", "nnodes", "headless")
    return {key: getattr(options, key) for key in keys}


def knows():
    from transformers import CONFIG_MAPPING
    from vllm.envs import environment_variables
    from vllm.model_executor.models.interfaces import supports_eagle3
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    sample = [f"{name}ForCausalLM" for name in ("Llama", "Qwen2", "Qwen3", "Gemma2", "GptOss", "Falcon")]
    return {
        "package": vllm.__path__[0],
        "shows_hidden_states": {
            name: supports_eagle3(ModelRegistry._try_load_model_cls(name)) for name in sample
        },
        "architectures": list(ModelRegistry.get_supported_archs()),
        "model_types": list(CONFIG_MAPPING.keys()),
        "reasoning_parsers": ReasoningParserManager.list_registered(),
        "tool_parsers": ToolParserManager.list_registered(),
        "variables": list(environment_variables),
    }


def reads_prompt(folder, template, variables):
    """The tokens of a chat, with our tokenizer folder and our template."""
    from vllm.renderers.hf import safe_apply_chat_template
    from vllm.tokenizers import get_tokenizer

    with open(template) as file:
        given = {"chat_template": file.read(), "return_dict": False, **variables}
    return safe_apply_chat_template(None, get_tokenizer(folder), [{"role": "user", "content": "Hi"}], **given)


def refuses_limits(context, requests):
    """Its refusal of each length of a prompt and `max_tokens`, or None."""
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    refusals = []
    for length, limit in requests:
        try:
            request = CompletionRequest(prompt="a", max_tokens=limit)
            request.build_tok_params(mock.Mock(max_model_len=context))._token_len_check(None, [1] * length)
            refusals.append(None)
        except Exception as error:
            refusals.append(str(error))
    return refusals


def reads_calls(path):
    """For each case in a file, the calls that its tool parser finds in a model's text."""
    with open(path) as file:
        cases = json.load(file)
    return {name: _calls(**case) for name, case in cases.items()}


def _calls(parser, reasoning, text, markers, tools):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
    tokenizer = _tokenizer(tuple(markers))
    if IS_NEWEST:
        made = ParserManager.get_parser(parser, reasoning, enable_auto_tools=True)(tokenizer, request.tools)
        tokens = tokenizer.encode(text)
        calls = made.parse(text, request, enable_auto_tools=True, model_output_token_ids=tokens)[2] or ()
    else:
        made = ParserManager.get_tool_parser(parser, enable_auto_tools=True)(tokenizer, request.tools)
        calls = [call.function for call in made.extract_tool_calls(text, request).tool_calls]
    return [[call.name, json.loads(call.arguments)] for call in calls]


@cache
def _tokenizer(markers):
    """A token for each byte, and one for each marker."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    suffix = ":opensource" * any(":opensource" in marker for marker in markers)  # as Hy3's tokenizer says
    made.add_tokens([*markers, f"<think{suffix}>", f"</think{suffix}>"])
    return PreTrainedTokenizerFast(tokenizer_object=made, token_suffix=suffix)


def _options(command):
    options = parser().parse_args([*command[3:], "--skip-tokenizer-init", "--enforce-eager"])
    options.model = options.tokenizer = options.model_tag  # Only a start writes the tokenizer's folder.
    options.moe_backend = (
        "auto"  # Experts keep no cache, and this platform has only a CPU's kernels for them.
    )
    return options


def _config(options):
    from vllm.engine.arg_utils import AsyncEngineArgs

    # It would start a Python for each architecture.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        return AsyncEngineArgs.from_cli_args(options).create_engine_config()


def pools(command):
    """What it makes of our command for a model that embeds or reranks, and of the gateway's fields."""
    from vllm.entrypoints.pooling.embed.protocol import EmbeddingCompletionRequest

    model = _config(_options(command)).model_config
    return {
        "runner": model.runner_type,
        "pooling": model.pooler_config.seq_pooling_type,
        "context": model.max_model_len,
        "fields": list(EmbeddingCompletionRequest.model_fields),
    }


def sizes_cache(command):
    """The steps of its own start, from our command to the cache's layout; or why it would not start."""
    options, stages = _options(command), []
    for stage in range(options.pipeline_parallel_size):
        config = _config(options)
        stages.append(_layers_of(config, stage))
    lay_out = _pools if IS_NEWEST else _pools_of_0_19
    try:
        return lay_out(config, stages, [options.kv_cache_memory_bytes] * len(stages))
    except ValueError as error:
        return str(error)


def _pools(config, stages, memory):
    """For each stage: its blocks, and how many of them a request of full context takes in each group."""
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning

    layouts = [[layout.name for layout in get_supported_kv_cache_layouts([])]]
    resolve_kv_cache_layout(config, layouts, [layer for layers in stages for layer in layers.values()])
    groups = planning.get_global_kv_cache_groups(config, stages)
    pools = planning.get_kv_cache_configs(config, stages, memory, groups)
    # The start has checked for room for every step in flight. Those further steps are not one request's own.
    with mock.patch.object(type(config), "max_concurrent_batches", 1):
        return [
            {
                "blocks": pool.num_blocks,
                "block_bytes": planning._pool_bytes_per_block(config, pool.kv_cache_groups),
                "groups": [
                    [group.manager_cls.__name__, group.max_allocated_blocks_per_request(config)]
                    for group in pool.kv_cache_groups
                ],
            }
            for pool in pools
        ]


def _pools_of_0_19(config, stages, memory):
    from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

    def blocks(spec):
        return math.ceil(spec.max_memory_usage_bytes(config) / spec.page_size_bytes)

    return [
        {
            "blocks": pool.num_blocks,
            "block_bytes": sum(tensor.size for tensor in pool.kv_cache_tensors) // pool.num_blocks,
            "groups": [
                [type(group.kv_cache_spec).__name__, blocks(group.kv_cache_spec)]
                for group in pool.kv_cache_groups
            ],
        }
        for pool in get_kv_cache_configs(config, stages, memory)
    ]


def _layers_of(config, stage):
    """Its own model class, built on the meta device as the first worker of this stage would."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu import attn_utils

    def group(size, rank=0):
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        inner = mock.Mock(size=lambda: size, rank=lambda: rank)
        return mock.Mock(world_size=size, rank=rank, rank_in_group=rank, device_group=inner, **ends)

    parallel = config.parallel_config
    groups = {name: group(1) for name in ("_DP", "_DCP", "_PCP")}
    groups |= {
        name: group(parallel.tensor_parallel_size)
        for name in ("_TP", "_ETP", "_EP")
        if hasattr(parallel_state, name)
    }
    groups["_PP"] = group(parallel.pipeline_parallel_size, stage)
    if IS_NEWEST:  # These two keep a further copy of their state, but only on a GPU.
        on_gpu = mock.Mock(wraps=AsOnAGpu(), is_cpu=lambda: False, is_cuda_alike=lambda: True)
        for layer in ("short_conv", "gdn.qwen_gdn_linear_attn"):
            importlib.import_module(f"vllm.model_executor.layers.mamba.{layer}").current_platform = on_gpu
    else:  # It looks for kernels as it builds.
        torch.ops._C.gelu_tanh_and_mul = mock.Mock()
        importlib.import_module(
            "vllm.model_executor.layers.attention.mla_attention"
        ).flash_attn_varlen_func = mock.Mock()
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)
            if guessing := config.speculative_config:
                _add_guessing_layers(config, guessing.draft_model_config)
        vllm.platforms.current_platform.update_block_size_for_backend(config)
        return (attn_utils.get_kv_cache_layer_configs if IS_NEWEST else attn_utils.get_kv_cache_spec)(config)


def _add_guessing_layers(config, draft):
    """A draft model or the prediction heads. Their layers register with the model's own."""
    from vllm.config import replace
    from vllm.model_executor.model_loader.utils import initialize_model

    is_own_model = config.speculative_config.method == "draft_model"
    own = replace(config, model_config=draft) if is_own_model else config
    initialize_model(own, model_config=draft, prefix="draft_model" if is_own_model else "")


if __name__ == "__main__":
    print("\n" + json.dumps([globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]))
