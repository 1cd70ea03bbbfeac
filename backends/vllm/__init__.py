"""vLLM, in the newest release that the driver, the Python and the model allow."""

from launcher.backend import (
    Backend,
    Dtype,
    Job,
    Launch,
    Memory,
    Overrides,
    Pace,
    Setup,
    Site,
    StokerError,
    Support,
    options,
    parse_version,
    require,
)

from .. import common, harmony
from . import cpu, kernels, parsers, pooling, releases, sizing, speculation
from .api import API

SIXTEEN_BITS: tuple[Dtype, ...] = ("bfloat16", "float16")  # all that its quantised kernels compute in


class Vllm(Backend):
    name = "vllm"
    kinds = ("cuda", "rocm")
    speed = 50
    api = API
    tasks = ("generate", "embed", "rerank")

    def runs_on(self, job: Job) -> bool:
        return cpu.is_named(job) if job.device.kind == "cpu" else super().runs_on(job)

    def support(self, job: Job) -> Support:
        require.not_gguf(job)
        require.capability(job, (7, 5))
        needs_float32 = job.settings.dtype == "float32" or (
            job.model.overflows_float16 and not job.machine.has_bfloat16(job.device)
        )
        common.require_room_for_heads(job, needs_float32)
        require.compiler(job)
        release, needs = releases.choose(job)
        if job.device.kind == "rocm" and not needs.pick(job):
            message = "vllm has no wheel for ROCm that Stoker can install."
            raise StokerError("device-unsupported", message, "Give --engine-python a ROCm build of vLLM.")
        stored = job.model.weights.quantization
        is_integer = stored is not None and stored.method in ("awq", "gptq")
        only_float16 = stored and is_integer and (job.device.capability < (8, 0) or stored.bits < 4)
        takes_float32 = not stored and (needs_float32 or common.has_room_for_heads(job, 4))
        speculations = speculation.choices(job, release, needs)
        return Support(
            needs,
            dtypes=("float16",) if only_float16 else Support.dtypes if takes_float32 else SIXTEEN_BITS,
            quantizes=() if needs_float32 or job.device.kind == "cpu" else ("8bit",),
            spans_nodes=True,
            sizes_cache=True,
            most_concurrency=pooling.CONCURRENCY if job.model.pooling else 1024,
            pipelines=not job.draft,
            runs_copies=True,
            unusable_bytes=common.wsl_reserve(job),
            flash_attention=job.device.capability >= (8, 0),
            dequantize=common.has_legacy_weights(job.model),
            notes=kernels.notes(job, release),
            quantizes_cache=kernels.quantizes_cache(job) and not needs_float32,
            speculations=speculations,
        )

    def overrides(self, job: Job) -> Overrides:
        return sizing.read_overrides(job)

    def pace(self, job: Job, setup: Setup) -> Pace:
        return common.pace_with_graphs(job, setup)

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        memory = sizing.serving_memory(job, support, setup)
        return cpu.with_processes(memory) if job.device.kind == "cpu" else memory

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        model, settings, memory = job.model, job.settings, self.memory(job, support, setup)
        parser = None if model.pooling else parsers.for_tools(model)
        reasoning_parser = parsers.for_reasoning(model, site)
        installed = parse_version(site.environment.packages.get("vllm", ""))
        release = releases.like(installed) if installed else releases.choose(job)[0]
        is_newest = release is releases.NEWEST
        arguments = options(
            host="127.0.0.1",
            port=site.port,
            served_model_name=site.name,
            quantization=setup.quantize and ("fp8_per_tensor" if is_newest else "fp8"),
            trust_remote_code=settings.trust_remote_code,
            enable_auto_tool_choice=bool(parser),
            tool_call_parser=parser,
            reasoning_parser=reasoning_parser,
            default_chat_template_kwargs=reasoning_parser and parsers.template_defaults(model),
            enforce_eager=job.device.kind == "cpu",  # It would compile C++ for minutes.
            disable_uvicorn_access_log=True,
            speculative_config=speculation.config(setup, site.draft),
        )
        arguments += job.arguments.other_options(
            {"--enable-prompt-tokens-details": ("--no-enable-prompt-tokens-details",)},
            enable_prompt_tokens_details=True,
        )
        if model.pooling:
            arguments += pooling.task_options(job)
        arguments += sizing.sizing_options(job, setup, memory)
        if job.device.kind == "cuda" and (not installed or installed >= (0, 19)):
            arguments += kernels.kernel_options(job, release, setup)
        if setup.nodes > 1:
            rank = settings.node_rank or 0
            arguments += options(
                nnodes=setup.nodes,
                node_rank=rank,
                master_addr=settings.leader or "127.0.0.1",
                headless=rank > 0,
            )
        env = {
            "VLLM_API_KEY": site.key,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CACHE_ROOT": str(settings.home / "caches" / "vllm"),
            "FLASHINFER_WORKSPACE_BASE": str(settings.home / "caches"),
            **kernels.variables(release),
            **harmony.variables(job),
        }
        if setup.nodes == 1:  # Gloo would listen on the address of the host's name, even for one device.
            env |= {
                "VLLM_HOST_IP": "127.0.0.1",
                "GLOO_SOCKET_IFNAME": "lo0" if job.machine.os == "macos" else "lo",
            }
        if job.machine.wsl and is_newest:  # Without it, some releases die of "UVA is not available".
            env["VLLM_WSL2_ENABLE_PIN_MEMORY"] = "1"
        if job.device.kind == "cpu":
            env |= cpu.variables(job, installed, memory)
        program = (
            str(site.environment.executable),
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(site.model),
        )
        parses_reasoning = bool(reasoning_parser) or job.arguments.has("--reasoning-parser")
        command = (*program, *arguments, *settings.engine_args)
        return Launch(
            command,
            env,
            stop_seconds=10,
            parses_reasoning=parses_reasoning,
            fatal_output=pooling.FATAL_OUTPUT,
        )

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:
        harmony.supply_vocabulary(job, site)
