"""lmdeploy's PyTorch engine."""

import math
import re
from dataclasses import replace
from typing import Any

from launcher.backend import (
    GIB,
    Api,
    Backend,
    Job,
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
    worker_command,
)

from . import common

RUNTIME = GIB  # the CUDA context and captured graphs; an estimate
BLOCK_TOKENS = 64
FEWEST_BLOCKS = 16
RESERVED_BLOCKS = 2
SPARE_STATES = 2
STEP_TOKENS = 2048
TOOL_PARSERS = {"qwen3-xml": "qwen3coder", "llama3": "llama3"}
TOOL_PARSERS_BY_TYPE = {
    "qwen2": "qwen2d5",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "qwen3_next": "qwen3",
    "internlm2": "internlm",
    "glm4_moe": "glm47",
    "kimi_k2": "kimi-k2",
    "deepseek_v32": "deepseek-v32",
    "deepseek_v4": "deepseek-v4",
}


def _with_own_formats(body: dict[str, Any]) -> dict[str, Any]:
    asked = body.pop("structured_outputs", {})
    if pattern := asked.get("regex") or "|".join(map(re.escape, asked.get("choice", ()))):
        body["response_format"] = {"type": "regex_schema", "regex_schema": pattern}
    if "response_format" in body and body.get("tool_choice") != "required":
        # Its grammar holds from the first token, and its parser would take the reply for a thought.
        off = {"enable_thinking": False, "thinking": False}
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), **off}
    return body


class Lmdeploy(Backend):
    name = "lmdeploy"
    kinds = ("cuda",)
    speed = 40
    api = Api(
        lacks=frozenset(
            {"presence_penalty", "frequency_penalty", "echo"}  # accepted, and ignored
            | {"logprobs", "top_logprobs"}  # need an engine mode that slows every request
            | {"logit_bias"}  # cannot be pickled on its way to the engine's process
        ),
        reads_token_ids=False,
        extensions=frozenset(
            "guided_choice guided_regex chat_template_kwargs ignore_eos include_stop_str_in_output".split()
        ),
        reads_named_tool=False,
        forces_calls=False,  # Only some of its parsers can.
        rewrite=_with_own_formats,
        owner="lmdeploy",
    )

    def support(self, job: Job) -> Support:
        model = job.model
        require.not_gguf(job)
        require.capability(job, (7, 5))
        common.require_room_for_heads(job)
        for name in _class_names(model):
            require.architecture(job, name, name in common.architectures("lmdeploy"))
        require.quantization(job, _reads_quantization(job))
        require.compiler(job)
        if job.machine.arch != "x86_64" and not job.named_environment:
            message = f"lmdeploy has no wheel for {job.machine.arch}."
            job.predict_failure("device-unsupported", message, "Give --engine-python a build of it.")
        require.python(job, (3, 10), (3, 13))
        extras = ("lmdeploy", "transformers4" if common.has_old_code(model) else "transformers")
        is_awq = model.weights.quantization and model.weights.quantization.method == "awq"
        return Support(
            PythonNeeds.from_extras(job, extras, ("lmdeploy>=0.18",), extra_bytes=2 * GIB),
            dtypes=("float16",) if is_awq else ("bfloat16", "float16"),
            flash_attention=job.device.capability >= (8, 0),
            dequantize=common.has_legacy_weights(model),
            sizes_cache=True,
            most_concurrency=512,
            unusable_bytes=common.wsl_reserve(job),
        )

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
        )

    def pace(self, job: Job, setup: Setup) -> Pace:
        return common.pace_with_graphs(job, setup)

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
        settings, dialect = job.settings, job.model.tool_format
        reasoning_parser = _reasoning_parser(job.model, site)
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
            # It would otherwise guess a template from words in the folder's path.
            chat_template="hf" if job.model.chat_template or not job.model.vision else None,
            tool_call_parser=TOOL_PARSERS.get(dialect or "") or TOOL_PARSERS_BY_TYPE.get(job.model.text_type),
            reasoning_parser=reasoning_parser,
            trust_remote_code=settings.trust_remote_code,
            disable_fastapi_docs=True,
        )
        program = (*worker_command(site.environment.executable, "lmdeploy_server"), "serve", "api_server")
        command = (*program, str(site.model), *arguments, *settings.engine_args)
        # On several GPUs it would ask Ray for 30% of the host's memory, more than a pod's /dev/shm.
        env = {"STOKER_ENGINE_KEY": site.key, "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(GIB)}
        parses_reasoning = bool(reasoning_parser) or job.arguments.has("--reasoning-parser")
        return Launch(command, env, stop_seconds=10, parses_reasoning=parses_reasoning)


def _reasoning_parser(model: Model, site: Site) -> str | None:
    """Both of these take the reply to begin inside the thought, unless the request turns it off."""
    markers = model.reasoning.markers
    if not markers or markers.opener != "<think>" or not common.suits_reasoning_parsers(model, site):
        return None
    if model.reasoning.is_off_by_default:
        return "deepseek-v3"
    return "default" if model.reasoning.switches or model.reasoning.is_always_open else None


def _class_names(model: Model) -> list[str]:
    """lmdeploy looks up the class that auto_map names, and for InternVL the language model's as well."""
    brought = (model.config.get("auto_map") or {}).get("AutoModelForCausalLM")
    inner = (model.config.get("llm_config") or {}).get("architectures") or []
    return [str(brought).rpartition(".")[2] if brought else model.architecture, *inner[:1]]


def _reads_quantization(job: Job) -> bool:
    stored = job.model.weights.quantization
    if stored is None or stored.method in ("awq", "smooth_quant"):
        return True
    if stored.method == "compressed-tensors":
        is_int4 = all(
            (s.get("num_bits"), s.get("group_size"), s.get("symmetric")) == (4, 32, True)
            for s in stored.schemes
        )
        return is_int4 and stored.options.get("format") == "pack-quantized"
    return stored.method == "fp8" and job.device.capability >= (9, 0)


def _blocks(job: Job, setup: Setup) -> int:
    """It silently cuts the context to what its reserve leaves. Each further request starts a block too."""
    needed = math.ceil(setup.cache_tokens / BLOCK_TOKENS) + RESERVED_BLOCKS + setup.concurrency - 1
    return job.arguments.number("--num-gpu-blocks") or max(FEWEST_BLOCKS, needed)


def _share_of_the_rest(job: Job) -> int | None:
    """The bytes that --cache-max-entry-count takes of what the weights and the runtime leave."""
    if not (share := job.arguments.share("--cache-max-entry-count")):
        return None
    devices = job.devices[: job.arguments.number("--tp") or len(job.settings.devices or [0])]
    weights = Setup(devices, "float16", BLOCK_TOKENS).weight_bytes(job.model)
    return max(1, int(share * (job.device.memory_free - weights - 2 * RUNTIME)))
