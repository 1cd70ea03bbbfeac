"""lmdeploy's PyTorch engine."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.backend import (
    GIB,
    Api,
    Backend,
    Job,
    Knob,
    Launch,
    Memory,
    Model,
    Overrides,
    Pace,
    PythonNeeds,
    Setup,
    Site,
    Support,
    as_dtype,
    require,
    tensor_parallel_objection,
    worker_command,
)

from .. import common, harmony
from ..kernel_tables import kernel_table
from ..quantized_layers import SIXTEEN_BITS, QuantizedLayers, stored_matrices
from . import parsers
from .api import AS_PUBLISHED, with_our_worker
from .config_overrides import hf_overrides

SERVER = Path(__file__).parent / "workers" / "lmdeploy_server.py"
RUNTIME = GIB  # the CUDA context and captured graphs; an estimate
BLOCK_TOKENS = 64
FEWEST_BLOCKS = 16
RESERVED_BLOCKS = 2
SPARE_STATES = 2
STEP_TOKENS = 2048


class Lmdeploy(Backend):
    name = "lmdeploy"
    kinds = ("cuda",)
    formats = ("safetensors",)
    speed = 40
    api = AS_PUBLISHED

    def api_for(self, job: Job) -> Api:
        return with_our_worker(job)

    def support(self, job: Job) -> Support:
        model = job.model
        require.capability(job, (7, 5))
        common.require_room_for_heads(job)
        for name in _class_names(model):
            _require_architecture(job, name)
        layers = _quantized_layers(job)
        layers.require_kernels(kernel_table("lmdeploy").where_else)
        require.quantization(job, _reads_description(model))
        require.compiler(job)
        if job.machine.arch != "x86_64" and not job.named_environment:
            message = f"lmdeploy has no wheel for {job.machine.arch}."
            job.predict_failure("device-unsupported", message, "Give --engine-python a build of it.")
        require.python(job, (3, 10), (3, 13))
        extras = ("lmdeploy", "transformers4" if common.has_old_code(model) else "transformers")
        return Support(
            PythonNeeds.from_extras(job, extras, ("lmdeploy>=0.18",), extra_bytes=2 * GIB),
            dtypes=layers.dtypes or SIXTEEN_BITS,
            flash_attention=job.device.capability >= (8, 0),
            dequantize=common.has_legacy_weights(model),
            sizes_cache=True,
            most_concurrency=512,
            unusable_bytes=common.wsl_reserve(job),
            start_seconds=30,
        )

    def split_objection(self, job: Job, support: Support, devices: int) -> str | None:
        why = tensor_parallel_objection(job.model, devices, whole_groups=False)
        return why or _quantized_layers(job).split_objection(devices)

    def overrides(self, job: Job) -> Overrides:
        given = job.arguments
        blocks = given.number("--num-gpu-blocks")
        return Overrides(
            context=given.number("--session-len"),
            concurrency=given.number("--max-batch-size"),
            cache_tokens=blocks and max(1, blocks - RESERVED_BLOCKS) * BLOCK_TOKENS,
            cache_bytes=None if blocks else _share_of_the_rest(job),
            cache_bits=8 if given.number("--quant-policy") in (4, 8) else None,
            dtype=as_dtype(given.text("--dtype")),
            tensor_parallel=given.number("--tp"),
            has_own_template=given.has("--chat-template"),
        )

    def pace(self, job: Job, setup: Setup) -> Pace:
        return common.pace_with_graphs(job, setup)

    def knobs(self, job: Job, support: Support, setup: Setup) -> Sequence[Knob]:
        return [Knob.of("batch", ("--max-prefill-token-num",), job.arguments, STEP_TOKENS, (8192, 2048))]

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        model = job.model
        slots = replace(setup, context=_blocks(job, setup) * BLOCK_TOKENS, cache_size=0)
        cache = slots.tensor_parallel_cache_bytes(model) // (2 if setup.cache_bits == 8 else 1)
        state = sum(2 * state.convolution_values + 4 * state.state_values for state in model.shape.states)
        cache += state * (setup.concurrency + SPARE_STATES) // setup.tensor_parallel
        step = job.arguments.number("--max-prefill-token-num") or STEP_TOKENS
        logits = (2 * step + common.SAMPLER_BYTES * setup.concurrency) * model.shape.vocabulary
        overhead = RUNTIME + int(logits) + common.activation_bytes(model, setup, step)
        host = (2 + 2 * len(setup.devices)) * GIB
        return Memory(setup.weight_bytes(model, support.dequantize), cache, overhead, host)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        settings = job.settings
        reasoning_parser = parsers.for_reasoning(job.model, site)
        arguments = job.arguments.other_options(
            {"--num-gpu-blocks": ("--cache-max-entry-count",)},
            backend="pytorch",
            server_name="127.0.0.1",
            server_port=site.port,
            model_name=site.name,
            dtype=setup.dtype,
            tp=len(setup.devices),
            session_len=setup.context,
            num_gpu_blocks=_blocks(job, setup),
            max_batch_size=setup.concurrency,
            max_prefill_token_num=STEP_TOKENS,
            # For recurrent layers it would keep copies of their states, which the plan has no room for.
            # It cannot keep one key's prompts from another's.
            enable_prefix_caching=not (job.model.shape.hybrid or site.has_several_key_names),
            # It would otherwise guess a template from words in the folder's path.
            chat_template="hf" if parsers.uses_models_template(job) else None,
            tool_call_parser=parsers.for_tools(job.model),
            reasoning_parser=reasoning_parser,
            trust_remote_code=settings.trust_remote_code,
            generation_config="lmdeploy",  # No defaults of its own: the gateway sends the model's.
            hf_overrides=hf_overrides(job.model, setup.context),
            disable_fastapi_docs=True,
        )
        program = (*worker_command(site.environment.executable, SERVER), "serve", "api_server")
        command = (*program, str(site.model), *arguments, *settings.engine_args)
        # On several GPUs it would ask Ray for 30% of the host's memory, more than a pod's /dev/shm.
        env = {"STOKER_ENGINE_KEY": site.key, "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(GIB)}
        env["STOKER_END_TOKENS"] = common.end_tokens(site) or "[]"
        env["LMDEPLOY_USE_MODELSCOPE"] = "False"  # It gets a folder, and lacks that package.
        env |= harmony.variables(job)
        parses_reasoning = bool(reasoning_parser) or job.arguments.has("--reasoning-parser")
        return Launch(command, env, stop_seconds=10, parses_reasoning=parses_reasoning)

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:
        harmony.supply_vocabulary(job, site)


def _class_names(model: Model) -> list[str]:
    """The classes that lmdeploy must know: the model's, and for InternVL the language model's too."""
    brought = (model.config.get("auto_map") or {}).get("AutoModelForCausalLM")
    inner = (model.config.get("llm_config") or {}).get("architectures") or []
    return [str(brought).rpartition(".")[2] if brought else model.architecture, *inner[:1]]


def _require_architecture(job: Job, name: str) -> None:
    table = kernel_table("lmdeploy")
    require.architecture(job, name, name in common.architectures("lmdeploy"))
    table.require_architecture(job, name)
    if name in table.facts["ignores_routing_bias"]:
        message = f"lmdeploy gives wrong answers for {name}: it chooses experts without the router's bias."
        job.predict_failure("architecture-unsupported", message, "Use --backend vllm.")
    # transformers drops the first key while it reads a config that lacks the second, as published ones do.
    needed = {"full_attention_interval", "layer_types"}
    if job.model.text_type == "qwen3_next" and not needed <= job.model.text_config.keys():
        message = f"lmdeploy cannot read this config of {name}: it needs {' and '.join(sorted(needed))}."
        job.predict_failure("architecture-unsupported", message, "Use --backend vllm.")


def _quantized_layers(job: Job) -> QuantizedLayers:
    return kernel_table("lmdeploy").layers(job, stored_matrices(job.model))


def _reads_description(model: Model) -> bool:
    """Of compressed-tensors it reads only one group, which must be for every linear layer."""
    stored = model.weights.quantization
    if stored is None or stored.method != "compressed-tensors":
        return True
    groups = stored.options.get("config_groups")
    only = groups.get("group_0") if isinstance(groups, dict) and len(groups) == 1 else None
    return isinstance(only, dict) and only.get("targets") == ["Linear"]


def _blocks(job: Job, setup: Setup) -> int:
    """The number of cache blocks. With too few for its reserve, lmdeploy silently shortens the context."""
    needed = math.ceil(setup.cache_tokens / BLOCK_TOKENS) + RESERVED_BLOCKS + setup.concurrency - 1
    return job.arguments.number("--num-gpu-blocks") or max(FEWEST_BLOCKS, needed)


def _share_of_the_rest(job: Job) -> int | None:
    """The bytes that --cache-max-entry-count takes of what the weights and the runtime leave."""
    share = job.arguments.share("--cache-max-entry-count")
    if not share:
        return None
    devices = job.devices[: job.arguments.number("--tp") or len(job.settings.devices or [0])]
    weights = Setup(devices, "float16", BLOCK_TOKENS).weight_bytes(job.model)
    return max(1, int(share * (job.device.memory_free - weights - 2 * RUNTIME)))
