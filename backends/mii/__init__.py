"""DeepSpeed-MII's ragged engine, driven by our own worker in place of its server."""

import math
from dataclasses import replace
from pathlib import Path

from launcher.backend import (
    GIB,
    Backend,
    ContextLimit,
    Job,
    Launch,
    Memory,
    Model,
    Pace,
    PythonNeeds,
    Setup,
    Site,
    Support,
    dotted,
    options,
    require,
    worker_command,
)

from .. import common
from ..transformers.api import WORKER_API, api_for
from ..transformers.workers.sizes import STEP_TOKENS

SERVER = Path(__file__).parent / "workers" / "mii_server.py"
RUNTIME = GIB  # the CUDA context and its fixed buffers; an estimate
MODEL_TYPES = "opt llama mistral mixtral falcon phi phi3 qwen qwen2 qwen2_moe exaone4".split()
HEAD_SIZES = (64, 80, 96, 128)
GROUP_SIZES = (1, 2, 4, 5, 6, 7, 8, 16, 29, 35, 36, 71)
GROUP_SIZES_WITHOUT_ROTARY = (1, 2, 4, 5, 8)
SHORTEST_CONTEXT = 256  # to which a sliding window may limit it unasked
NEWEST_CAPABILITY = (9, 0)  # deepspeed-kernels holds sm_80 to sm_90


class Mii(Backend):
    name = "mii"
    kinds = ("cuda",)
    formats = ("safetensors",)
    speed = 20
    api = WORKER_API
    api_for = staticmethod(api_for)

    def support(self, job: Job) -> Support:
        model = job.model
        require.capability(job, (8, 0))
        if job.device.capability > NEWEST_CAPABILITY or job.machine.arch != "x86_64":
            message = "mii supports only x86-64, and compute capabilities 8.0 to 9.0."
            job.predict_failure("device-unsupported", message)
        if unsupported := _unsupported(model, job.settings.context or SHORTEST_CONTEXT):
            require.architecture(job, unsupported, is_supported=False)
        require.quantization(job, is_supported=False)
        require.compiler(job)
        windows = [cache.window for cache in model.shape.caches if cache.window >= SHORTEST_CONTEXT]
        limit = ContextLimit(min(windows), "mii does not follow a sliding window") if windows else None
        return Support(
            _needs(job),
            dtypes=("float16",) if model.model_type.startswith("qwen2") else ("bfloat16", "float16"),
            context_limit=limit,
            most_devices=1,
            dequantize=common.has_legacy_weights(model),
            reads_config_dtype=True,
            isolate=True,  # It unpickles a ds_model_config.pkl if it finds one.
            runs_code_unasked=True,
            sizes_cache=True,
            most_concurrency=64,
        )

    def pace(self, job: Job, setup: Setup) -> Pace:
        """An estimate of the speed. MII has no CUDA graphs, so Python launches each layer's kernels."""
        unread = common.unread_bytes(job.model, setup)
        return Pace(0.8, least_seconds=0.4e-3 * job.model.shape.layers, unread_bytes=unread)

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        model = job.model
        cache = model.shape.kv_bytes_per_token * _blocks(job, setup) * _block_tokens(model)
        # Unlike most engines it holds tied weights twice, and reads the whole model into main memory.
        output_layer = model.shape.vocabulary * model.shape.hidden * setup.value_bytes
        overhead = RUNTIME + output_layer + common.activation_bytes(model, setup, STEP_TOKENS)
        overhead += int(common.SAMPLER_BYTES * setup.concurrency * model.shape.vocabulary)
        host = 2 * GIB + model.weights.stored_bytes
        return Memory(setup.weight_bytes(model, support.dequantize), cache, overhead, host)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        settings = job.settings
        arguments = options(
            name=site.name,
            port=site.port,
            context=setup.context,
            concurrency=setup.concurrency,
            cache_tokens=setup.cache_tokens,
            blocks=_blocks(job, setup),
            end_tokens=common.end_tokens(site),
            trust_remote_code=settings.trust_remote_code,
        )
        command = (*worker_command(site.environment.executable, SERVER), str(site.model), *arguments)
        env = {**common.worker_variables(site), "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        return Launch((*command, *settings.engine_args), env, parses_reasoning=True)


def _unsupported(model: Model, context: int) -> str | None:
    shape, kind = model.shape, model.model_type
    if kind not in MODEL_TYPES:
        return model.architecture
    if kind == "opt" and model.config.get("do_layer_norm_before") is False:
        return "OPT models that normalise after each layer, such as opt-350m"
    if kind == "opt" and (activation := model.config.get("activation_function", "relu")) != "relu":
        return f"OPT models with {activation}, such as Galactica"  # It would silently use ReLU.
    if shape.vocabulary % 8:
        return f"a vocabulary of {shape.vocabulary} tokens, which 8 does not divide"
    if model.config.get("alibi"):
        return "ALiBi"
    if any(0 < cache.window < context for cache in shape.caches):  # It would attend to every token.
        return "a sliding window that is shorter than the context"
    if shape.rope_scaling:
        return f"scaled RoPE ({shape.rope_scaling})"
    has_own_head_size = shape.head_size * shape.heads != shape.hidden
    if shape.head_size not in HEAD_SIZES or (has_own_head_size and kind in ("llama", "mistral", "qwen2")):
        return f"a head size of {shape.head_size} in this model"
    group = shape.heads // shape.kv_heads
    if group not in (GROUP_SIZES_WITHOUT_ROTARY if kind == "opt" else GROUP_SIZES):
        return f"{group} query heads for each key head"
    return None


def _needs(job: Job) -> PythonNeeds:
    """mii compiles its kernels, so its torch must match the toolkit as well as the driver."""
    machine, toolkit = job.machine, job.machine.cuda_toolkit
    # A driver runs older CUDA too: take the torch that the toolkit can build for, where there is one.
    newest = min(machine.driver_cuda, max(toolkit, (12, 0))) if toolkit else machine.driver_cuda
    narrowed = replace(job, machine=replace(machine, driver_cuda=newest))
    accepts = ("deepspeed-mii>=0.3.3",)
    needs = PythonNeeds.from_extras(narrowed, ("mii", "transformers4"), accepts, extra_bytes=GIB)
    needs = replace(needs, cuda_major=toolkit[0] if toolkit else None)
    torch = needs.pick(job) or needs.torch  # installed, or to be installed
    torch_cuda = torch.cuda if torch else ()
    fix = f"Install CUDA toolkit {dotted(torch_cuda[:1]) or 12}.x and set CUDA_HOME, or leave out --backend."
    if not toolkit:
        message = "mii compiles CUDA kernels, and there is no CUDA toolkit."
        job.predict_failure("toolkit-mismatch", message, fix)
    if mismatch := machine.toolkit_mismatch(torch_cuda):
        job.predict_failure("toolkit-mismatch", f"mii compiles CUDA kernels. {mismatch}", fix)
    return needs


def _block_tokens(model: Model) -> int:
    return 128 if model.shape.head_size <= 64 else 64


def _blocks(job: Job, setup: Setup) -> int:
    """The number of cache blocks, with one more for each request, whose last block is partly unused."""
    return math.ceil(setup.cache_tokens / _block_tokens(job.model)) + setup.concurrency
