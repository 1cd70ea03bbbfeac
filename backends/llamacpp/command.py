"""llama-server's command line for a setup."""

from pathlib import Path

from launcher.backend import MIB, Job, Launch, Model, Setup, Site, options, template_for, write_atomically

from . import drafting, pooling_models, readable, request_limit
from .answers import chat_template, sampling
from .answers.build import RunningBuild
from .api import running_api
from .conversion.converter import CONVERTED, PROJECTOR
from .conversion.convertible import has_projector
from .conversion.rope import rope_table
from .install import binary
from .server_flags import prediction_layers
from .sizing import memory
from .sizing.kv_cache import KvCache
from .slot_owners import SlotOwners, separation_for
from .slots import FOLDER_FLAG, slots_for
from .threads import spin_variables

ALL_LAYERS = 999
TEMPLATE_FILE = "chat.jinja"
NO_PREFILL = "--no-prefill-assistant"  # A last assistant message is then followed by a new turn.


def launch(job: Job, setup: Setup, site: Site, server: binary.LlamaServer) -> Launch:
    model = job.model
    cache = memory.cache_for(job, setup)
    flags = cache.flags
    setup = cache.setup
    cache_type = "q8_0" if setup.cache_bits == 8 else None
    alias = site.name.replace(",", "-").lstrip("-") or "model"  # It splits on commas.
    template_file = site.scratch / TEMPLATE_FILE
    has_parsers = _write_template(model, site, server, template_file)
    files = options(
        model=gguf_files(model, site.model)[0],
        mmproj=site.model / (model.weights.projector or PROJECTOR) if has_projector(model) else None,
        alias=alias,
        host="127.0.0.1",
        port=site.port,
        chat_template_file=template_file if template_file.exists() else None,
    )
    sizes = flags.other_options(
        {},
        ctx_size=cache.tokens,
        cache_type_k=cache_type,
        cache_type_v=cache_type,
        threads=job.machine.cores,
        n_gpu_layers=_gpu_layers(model, setup),
        n_cpu_moe=setup.cpu_expert_layers or None,
        tensor_split=memory.tensor_split(cache) if len(setup.devices) > 1 else None,
    )
    task = pooling_models.task_flags(job) if model.pooling else ()
    devices = binary.device_ids(server, setup.devices, job.machine)
    draft = gguf_files(job.for_draft().model, site.draft)[0] if site.draft else None
    owners = None
    if site.has_several_key_names and not model.pooling and separation_for(job, server) == "if told":
        owners = SlotOwners(setup.concurrency)
    slots = slots_for(cache, server, owners)
    slot_flags: dict[str, object] = {"--no-slots": True}
    if slots:
        slot_flags = {"--slots": True, FOLDER_FLAG: site.scratch}
    if owners:  # Any slot could take a prompt from there.
        slot_flags["--cache-ram"] = 0
    optional: list[str] = []
    for flag, value in {**_optional_flags(cache, server, devices, draft), **slot_flags}.items():
        if value is None or value is False or flags.has(flag) or not server.has_flag(flag):
            continue
        optional += [flag] if value is True else [flag, str(value)]
    # A GGUF file has lost its generation config, so the tokens that the engine knows by name must stay.
    guesses_end_tokens = not server.is_patched or model.weights.format == "gguf"
    optional += sampling.end_token_flags(site.rules, not guesses_end_tokens, flags)
    optional += readable.missing_key_flags(job)
    template = site.rules.template
    if template is None and server.has_flag(NO_PREFILL):
        optional.append(NO_PREFILL)
    parses_replies = has_parsers and not (template and chat_template.has_plain_replies(template))
    speculates = bool(setup.speculation.methods)
    build = RunningBuild(
        server.is_patched, guesses_end_tokens, has_projector(model), parses_replies, speculates
    )
    env = {"LLAMA_API_KEY": site.key, **spin_variables(job, setup)}
    if devices and not devices[0].startswith("Vulkan") and not flags.has("--device"):
        env["GGML_DISABLE_VULKAN"] = "1"  # A build may have Vulkan too, which sees every card.
    return Launch(
        (*binary.program(site.environment.executable), *files, *sizes, *task, *optional, *flags.words),
        env,
        model_name=alias,
        parses_reasoning=True,
        fatal_output=drafting.FATAL_OUTPUT if draft else {},
        api=running_api(job, server, template, build, has_parsers, owners),
        conversations=slots,
    )


def _write_template(model: Model, site: Site, server: binary.LlamaServer, path: Path) -> bool:
    """Write the engine's chat template, if it needs one. False if it can have no parsers for the model."""
    template = site.rules.template
    if template is None:  # The user's flags lay out the chat, or this is a plan's preview.
        if site.rules.sampling and (supplied := template_for(model)):
            write_atomically(path, supplied.jinja)
        return True
    write_atomically(path, chat_template.wrapper(template.jinja_for_tools or template.jinja))
    if binary.reads_template(server.executable, path):
        return True
    write_atomically(path, chat_template.wrapper())
    return False


def gguf_files(model: Model, folder: Path) -> list[Path]:
    names = model.weights.files if model.weights.format == "gguf" else [CONVERTED]
    return [folder / name for name in names]


def repacks_weights(job: Job, setup: Setup) -> bool:
    """Whether the CPU's kernels copy the weights into a layout of their own."""
    stored = job.model.weights.quantization
    if setup.quantize:
        bits = int(setup.quantize.removesuffix("bit"))
    elif stored:
        bits = stored.bits
    else:
        return False
    is_plain_x86 = job.machine.arch == "x86_64" and "amx_int8" not in job.machine.cpu_flags
    return bits <= 4 or not is_plain_x86


def _optional_flags(
    cache: KvCache, server: binary.LlamaServer, devices: tuple[str, ...], draft: Path | None
) -> dict[str, object]:
    """The flags that are left out if a build lacks them. True is a switch; None and False are unset."""
    job = cache.job
    setup = cache.setup
    on_cpu = setup.device.kind == "cpu"
    rope = rope_table(job.model)
    return {
        "--kv-unified": True,
        "--parallel": setup.concurrency if server.has_flag("--kv-unified") else None,
        **request_limit.limit_flags(job, setup, server),
        # It reads these from the header for a few architectures only.
        "--yarn-beta-fast": rope.get("beta_fast"),
        "--yarn-beta-slow": rope.get("beta_slow"),
        "--fit": "off",
        "--cache-ram": cache.prompt_cache_bytes // MIB,
        "--no-cache-idle-slots": True,  # Idle conversations stay in the cache, where they need no copy.
        **drafting.flags_for(job, setup, draft),
        "--ctx-checkpoints": cache.checkpoints,
        "--device": ",".join(devices) or None,
        "--no-mmproj-offload": on_cpu and has_projector(job.model),
        # Repacked weights would otherwise be in memory twice, once as the mapped file.
        "--load-mode": "none" if on_cpu and repacks_weights(job, setup) else None,
        **sampling.sampling_flags(job, setup),
        "--jinja": True,
        "--no-warmup": True,  # Our first answer is the warm-up.
        "--no-webui": True,
        "--sse-ping-interval": -1,  # The watchdog would count a ping as progress.
    }


def _gpu_layers(model: Model, setup: Setup) -> int:
    if setup.device.kind == "cpu":
        return 0
    if not setup.cpu_layers:
        return ALL_LAYERS
    return model.shape.layers + prediction_layers(model) + 1 - setup.cpu_layers  # 1: the output layer
