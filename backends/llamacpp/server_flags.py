"""llama-server's flags that change memory, and what the user's arguments after `--` set with them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from launcher.backend import EngineArguments, Job, Model, Overrides, StokerError

from .install.features import read_table

MOST_SLOTS = 256
# Its defaults for --ubatch-size, --batch-size and --spec-draft-n-max.
STEP_TOKENS = 512
BATCH_TOKENS = 2048
DRAFT_TOKENS = 3
PART = r"(\d{1,9}(\.\d*)?|\.\d+)"
SPLIT = rf"(?=.*[1-9]){PART}([,/]{PART})*"  # not all zero
ALIASES = {
    "--ctx-size": ("-c",),
    "--parallel": ("-np",),
    "--batch-size": ("-b",),
    "--ubatch-size": ("-ub",),
    "--cache-type-k": ("-ctk",),
    "--cache-type-v": ("-ctv",),
    "--cache-ram": ("-cram",),
    "--ctx-checkpoints": ("-ctxcp", "--swa-checkpoints"),
    "--kv-unified": ("-kvu", "--no-kv-unified", "-no-kvu"),
    "--flash-attn": ("-fa",),
    "--n-gpu-layers": ("-ngl", "--gpu-layers"),
    "--n-cpu-moe": ("-ncmoe", "--cpu-moe", "-cmoe"),
    "--split-mode": ("-sm",),
    "--tensor-split": ("-ts",),
    "--threads": ("-t",),
    "--device": ("-dev",),
    "--fit": ("-fit",),
    "--load-mode": ("-lm",),
    "--no-cache-idle-slots": ("--cache-idle-slots",),
    "--spec-draft-model": ("-md", "--model-draft"),
    "--spec-draft-hf": ("-hfd", "-hfrd", "--hf-repo-draft"),
    "--spec-draft-ngl": ("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft"),
    "--spec-draft-type-k": ("-ctkd", "--cache-type-k-draft"),
    "--spec-draft-type-v": ("-ctvd", "--cache-type-v-draft"),
}
# With one of these the engine lays out each chat itself.
CHANGE_THE_PROMPT = """
    --chat-template --chat-template-file --chat-template-kwargs --no-jinja --reasoning -rea --reasoning-budget
    --reasoning-effort --reasoning-format --reasoning-preserve --no-reasoning-preserve
""".split()
CACHE_BITS = {
    "f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "f8_e4m3": 8,
    "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5,
}  # fmt: skip
# The converter keeps their heads and the server runs them.
KEEP_THEIR_HEADS = "deepseek_v32 glm4_moe glm4_moe_lite glm_moe_dsa qwen3_5_moe_text qwen3_5_text".split()


class UserFlags(EngineArguments):
    """The user's arguments. Each method takes a flag's long name, and looks for its aliases too."""

    def has(self, *flags: str) -> bool:
        return super().has(*_with_aliases(flags))

    def text(self, *flags: str) -> str | None:
        return super().text(*_with_aliases(flags))

    def integer(self, flag: str) -> int | None:
        """The flag's value, in digits only: the engine would read 32k as 32."""
        text = self.checked([flag], r"-?\d{1,9}", "a whole number", example="2")
        return int(text) if text else None

    def count(self, flag: str) -> int | None:
        """The flag's value. None if it is absent, or leaves the choice to the engine: 0 or less."""
        return max(0, self.integer(flag) or 0) or None

    @property
    def shares_cache(self) -> bool:
        return not self.has("--no-kv-unified", "-no-kvu")

    @property
    def offloads_cache(self) -> bool:
        return not self.has("--no-kv-offload", "-nkvo")

    @property
    def has_flash_attention(self) -> bool:
        return self.text("--flash-attn") not in ("off", "0", "false", "disabled")

    @property
    def batch_tokens(self) -> int:
        return self.count("--batch-size") or BATCH_TOKENS

    @property
    def step_tokens(self) -> int:
        return min(self.count("--ubatch-size") or STEP_TOKENS, self.batch_tokens)

    @property
    def draft_tokens(self) -> int:
        """The tokens that a draft model or the prediction heads propose in a step."""
        return self.count("--spec-draft-n-max") or DRAFT_TOKENS

    @property
    def for_draft(self) -> "UserFlags":
        """The flags as they apply to a draft, whose cache has types of its own."""
        keys = self.text("--spec-draft-type-k") or "f16"
        values = self.text("--spec-draft-type-v") or "f16"
        return UserFlags((*self.words, "--cache-type-k", keys, "--cache-type-v", values))

    @property
    def split(self) -> tuple[float, ...]:
        """Each device's part of the layers. Empty if the user leaves that to the plan."""
        text = self.checked(["--tensor-split"], SPLIT, "a number for each device", example="3,1")
        return tuple(map(float, re.split("[,/]", text))) if text else ()

    def cache_bits(self, planned: int) -> tuple[float, float]:
        """The bits for each value of the keys, and of the values."""
        ours = "q8_0" if planned == 8 else "f16"
        keys, values = (
            self.checked([flag], "|".join(CACHE_BITS), f"one of {', '.join(CACHE_BITS)}", example="q8_0")
            for flag in ("--cache-type-k", "--cache-type-v")
        )
        return CACHE_BITS[keys or ours], CACHE_BITS[values or ours]


def read_overrides(job: Job, limits_requests: bool) -> Overrides:
    """What the user's arguments set. `limits_requests`: the build can cap a request below the cache."""
    flags = UserFlags(job.settings.engine_args)
    slots = flags.count("--parallel")
    context = flags.count("--kv-unified-per-slot")
    cache_tokens = None
    if flags.has("--ctx-size"):
        cache_tokens = room = flags.count("--ctx-size") or job.model.shape.context
        if not flags.shares_cache:  # Each slot gets its part, so their number must be known.
            slots = slots or job.settings.concurrency
            room = max(1, cache_tokens // slots)
        if limits_requests:
            context = context or job.settings.context
        context = min(room, context or job.model.shape.context)
    cache_bits = None
    if flags.has("--cache-type-k") or flags.has("--cache-type-v"):
        cache_bits = 8 if max(flags.cache_bits(16)) < 16 else 16
    elif not flags.has_flash_attention:  # which a quantised cache needs
        cache_bits = 16
    given = Overrides(
        context=context,
        concurrency=slots,
        cache_tokens=cache_tokens,
        cache_bits=cache_bits,
        has_own_template=flags.has(*CHANGE_THE_PROMPT),
    )
    devices = 1 if flags.text("--split-mode") == "none" else len(flags.split)
    placed = replace(
        given,
        tensor_parallel=1 if devices else None,
        pipeline_parallel=devices or None,
        cpu_layers=offloaded_layers(flags, job.model),
        cpu_expert_layers=offloaded_expert_layers(flags, job.model),
    )
    return given if job.device.kind == "cpu" else placed


def require_slots(job: Job) -> None:
    slots = UserFlags(job.settings.engine_args).count("--parallel") or job.settings.concurrency
    if slots > MOST_SLOTS:
        message = f"llamacpp generates for at most {MOST_SLOTS} requests at once, not {slots}."
        raise StokerError("usage", message, f"Use --concurrency {MOST_SLOTS}; further requests wait.")


def runs_heads(model: Model) -> bool:
    """Whether the server can speculate with the prediction heads of a model of this family."""
    if model.weights.format == "gguf":
        return model.architecture in read_table()["runs prediction heads"]
    return model.text_type in KEEP_THEIR_HEADS


def prediction_layers(model: Model) -> int:
    """The number of prediction heads. --n-gpu-layers and --tensor-split count them, even if unused."""
    if model.weights.format == "gguf":
        return int(model.config.get("num_nextn_predict_layers", 0))
    return model.weights.prediction_layers if runs_heads(model) else 0


def offloaded_layers(flags: UserFlags, model: Model) -> int | None:
    if not flags.has("--n-gpu-layers"):
        return None
    if flags.text("--n-gpu-layers") in ("all", "auto"):
        return 0
    on_gpu = flags.integer("--n-gpu-layers") or 0
    layers = model.shape.layers
    # The output layer is the first to go to the GPU.
    return 0 if on_gpu < 0 else min(layers, max(0, layers + prediction_layers(model) + 1 - on_gpu))


def offloaded_expert_layers(flags: UserFlags, model: Model) -> int | None:
    if not flags.has("--n-cpu-moe") or not model.shape.experts:
        return None
    if flags.has("--cpu-moe", "-cmoe"):
        return model.shape.layers
    return min(model.shape.layers, flags.count("--n-cpu-moe") or 0)


def _with_aliases(flags: tuple[str, ...]) -> Iterator[str]:
    for flag in flags:
        yield from (flag, *ALIASES.get(flag, ()))
