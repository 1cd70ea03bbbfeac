"""Huawei's MindIE daemon, from the install that is on the machine."""

import math
import signal
from collections.abc import Iterable
from dataclasses import replace

from launcher.backend import (
    GIB,
    Backend,
    Environment,
    Job,
    Launch,
    Machine,
    Memory,
    Settings,
    Setup,
    Site,
    StokerError,
    Support,
    require,
    slug,
    with_ascend_variables,
)

from .. import common
from . import daemon_config, locate, staging
from .api import API

RUNTIME = 4 * GIB  # CANN's context and the graph runner's workspace; an estimate
FAMILIES = ("a2", "a3", "310p")
MODEL_TYPES = frozenset(
    """
    baichuan bloom chatglm deepseek deepseekv2 ernie_moe glm4_moe hunyuan internlm2 internlm3 kimi_k2 llama
    minicpm mistral mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe telechat
    """.split()
)
ALIASES = {"deepseek_v2": "deepseekv2", "deepseek_v3": "deepseekv2", "ernie4_5_moe": "ernie_moe"}
SCRIPTS = ("nnal/atb/set_env.sh", "atb-models/set_env.sh", "llm_model/set_env.sh", "mindie/set_env.sh")
# These would move it to other addresses, or make it look for other machines.
UNSET = ("MIES_CONTAINER_IP", "MIES_CONTAINER_MANAGEMENT_IP", "RANK_TABLE_FILE", "WORLD_SIZE")
IGNORE_PRIVATE_CONFIG = ("1.0.rc1", "1.0.rc2")
REPLACE_CONFIG = "--replace-installed-config"


class Mindie(Backend):
    name = "mindie"
    kinds = ("npu",)
    formats = ("safetensors",)
    speed = 50
    api = API
    variable_prefixes = ("MINDIE_", "ATB_")

    def support(self, job: Job) -> Support:
        model = job.model
        if job.device.ascend_family not in FAMILIES:
            message = (
                f"mindie does not support the {job.device.name}: it loads there, and then fails in warm-up."
            )
            fix = "Use --backend transformers, which runs on the NPU."
            job.predict_failure("device-unsupported", message, fix)
        found = locate.InstalledMindie().pick(job)
        if found is None:
            raise StokerError("engine-not-found", "mindie is not installed.", locate.HOW_TO_GET)
        model_type = ALIASES.get(model.model_type, model.model_type)
        require.architecture(job, model.architecture, model_type in (found.model_types or MODEL_TYPES))
        require.quantization(job, is_supported=False)
        version = job.machine.mindie or ""
        ignores_config = version.lower().startswith(IGNORE_PRIVATE_CONFIG)
        if ignores_config and REPLACE_CONFIG not in job.settings.engine_args:
            message = f"mindie {version} reads only its installed config, which Stoker may not edit unasked."
            fix = f"Upgrade it, or add: --backend mindie -- {REPLACE_CONFIG}"
            job.predict_failure("engine-too-old", message, fix)
        return Support(
            locate.InstalledMindie(),
            dtypes=("bfloat16", "float16"),
            dequantize=common.has_legacy_weights(model),
            reads_config_dtype=True,
            sizes_cache=True,
            most_concurrency=128,
        )

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        memory = super().memory(job, support, setup)
        # It takes the cache's size in whole gigabytes, and rounds each request up to a block.
        spare = memory.kv_cache * daemon_config.BLOCK_TOKENS * setup.concurrency // setup.cache_tokens
        cache = math.ceil((memory.kv_cache + spare) / GIB) * GIB
        overhead = RUNTIME + common.activation_bytes(job.model, setup, setup.context)
        return replace(memory, kv_cache=cache, overhead=overhead, host=2 * memory.host)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        stage = staging.folder_for(site)
        variables = [f"MIES_CONFIG_JSON_PATH={stage}/config.json", f"MINDIE_LOG_PATH={stage}"]
        variables.append("MINDIE_LOG_TO_FILE=0")  # Its own files might hold prompts.
        # Set after its scripts have run, because those turn console logging off.
        env = ("env", *(f"--unset={name}" for name in UNSET), *variables, "MINDIE_LOG_TO_STDOUT=1")
        arguments = [word for word in job.settings.engine_args if word != REPLACE_CONFIG]
        scripts = (*SCRIPTS, *map(str, locate.own_scripts(site.environment)))
        replaced = None
        if REPLACE_CONFIG in job.settings.engine_args:
            replaced = locate.stock_config(site.environment)
        return Launch(
            with_ascend_variables((*env, str(site.environment.executable), *arguments), *scripts),
            health="/v1/models",
            model_name=slug(site.name),  # It allows no slash.
            stop_signal=signal.SIGTERM,
            stop_seconds=25,
            cleanup=staging.cleanup_command(stage, replaced),
        )

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        return locate.find() if any(device.kind == "npu" for device in machine.accelerators) else ()

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:
        stock = locate.stock_config(site.environment)
        document = daemon_config.read(staging.original_of(stock))
        stage = staging.stage_model(site)
        cache = self.memory(job, support, setup).kv_cache // GIB
        daemon_config.fill(document, job, setup, site, cache)
        daemon_config.write(stage / "config.json", document)
        if REPLACE_CONFIG in job.settings.engine_args:
            staging.set_aside(stock)
            daemon_config.write(stock, document)
