"""llama-server's flags that change memory, and what the user's words after `--` say with them."""

import re
from dataclasses import dataclass, replace

from launcher.backend import EngineArguments, Job, Model, Overrides, StokerError

MOST_SLOTS = 256
STEP_TOKENS, BATCH_TOKENS, DRAFT_TOKENS = 512, 2048, 3  # its defaults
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
CACHE_BITS = {
    "f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "f8_e4m3": 8,
    "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5,
}  # fmt: skip
# The converter keeps their heads and the server runs them; as GGUF files name them, and as config.json does.
RUN_THEIR_HEADS = """
    deepseek2 deepseek32 glm-dsa glm4moe qwen35 qwen35moe
    deepseek_v32 glm4_moe glm4_moe_lite glm_moe_dsa qwen3_5_moe_text qwen3_5_text
""".split()


@dataclass(frozen=True)
class UserFlags:
    """Each method takes a flag's long name, and looks for its aliases too."""

    arguments: EngineArguments

    def has(self, flag: str) -> bool:
        return self.arguments.has(flag, *ALIASES.get(flag, ()))

    def text(self, flag: str) -> str | None:
        return self.arguments.text(flag, *ALIASES.get(flag, ()))

    def integer(self, flag: str) -> int | None:
        """The engine would read 32k as 32, so only digits are taken."""
        if (text := self.text(flag)) is None:
            return None
        if not re.fullmatch(r"-?\d{1,9}", text):
            raise _misuse(flag, text, "a whole number", "2")
        return int(text)

    def count(self, flag: str) -> int | None:
        """None also for zero or less, with which the engine decides."""
        return max(0, self.integer(flag) or 0) or None

    @property
    def shares_cache(self) -> bool:
        return not self.arguments.has("--no-kv-unified", "-no-kvu")

    @property
    def offloads_cache(self) -> bool:
        return not self.arguments.has("--no-kv-offload", "-nkvo")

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
        """What a draft model or the prediction heads guess in a step."""
        return self.count("--spec-draft-n-max") or DRAFT_TOKENS

    @property
    def for_draft(self) -> tuple[str, ...]:
        """The words as they apply to a draft, whose cache has types of its own."""
        keys, values = (self.text(f"--spec-draft-type-{part}") or "f16" for part in "kv")
        return (*self.arguments.words, "--cache-type-k", keys, "--cache-type-v", values)

    @property
    def split(self) -> tuple[float, ...]:
        """Each device's part of the layers; nothing if that is left to us."""
        if (text := self.text("--tensor-split")) is None:
            return ()
        parts = re.split("[,/]", text)
        if not all(re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", part) for part in parts) or not any(
            map(float, parts)
        ):
            raise _misuse("--tensor-split", text, "a number for each device", "3,1")
        return tuple(map(float, parts))

    def cache_bits(self, planned: int) -> tuple[float, float]:
        """For each value of the keys, and of the values."""
        ours = "q8_0" if planned == 8 else "f16"
        return self._type_bits("--cache-type-k", ours), self._type_bits("--cache-type-v", ours)

    def _type_bits(self, flag: str, ours: str) -> float:
        if (name := self.text(flag) if self.has(flag) else ours) not in CACHE_BITS:
            raise _misuse(flag, str(name), f"one of {', '.join(CACHE_BITS)}", "q8_0")
        return CACHE_BITS[name]


def read_overrides(job: Job, limits_requests: bool) -> Overrides:
    """`limits_requests`: this build can keep a request shorter than its cache."""
    flags, shape = UserFlags(job.arguments), job.model.shape
    slots, context = flags.count("--parallel"), flags.count("--kv-unified-per-slot")
    cache_tokens = (flags.count("--ctx-size") or shape.context) if flags.has("--ctx-size") else None
    if cache_tokens and not flags.shares_cache:  # Each slot gets its part, so their number must be known.
        slots = slots or job.settings.concurrency
    if cache_tokens:
        room = cache_tokens if flags.shares_cache else max(1, cache_tokens // (slots or 1))
        asked = context or (job.settings.context if limits_requests else None)
        context = min(room, asked or shape.context)
    cache_bits = None
    if flags.has("--cache-type-k") or flags.has("--cache-type-v"):
        cache_bits = 8 if max(flags.cache_bits(16)) < 16 else 16
    elif not flags.has_flash_attention:  # which a quantised cache needs
        cache_bits = 16
    sizes = Overrides(context=context, concurrency=slots, cache_tokens=cache_tokens, cache_bits=cache_bits)
    devices = _devices(flags)
    placed = replace(
        sizes,
        tensor_parallel=1 if devices else None,
        pipeline_parallel=devices,
        cpu_layers=_cpu_layers(flags, job.model),
        cpu_expert_layers=_cpu_expert_layers(flags, job.model),
    )
    return sizes if job.device.kind == "cpu" else placed


def require_slots(job: Job) -> None:
    slots = UserFlags(job.arguments).count("--parallel") or job.settings.concurrency
    if slots > MOST_SLOTS:
        message = f"llamacpp generates for at most {MOST_SLOTS} requests at once, not {slots}."
        raise StokerError("usage", message, f"Use --concurrency {MOST_SLOTS}; further requests wait.")


def prediction_layers(model: Model) -> int:
    """Blocks after the last layer. --n-gpu-layers and --tensor-split count them, even if they are not run."""
    if model.weights.format == "gguf":
        return int(model.config.get("num_nextn_predict_layers", 0))
    return model.weights.prediction_layers if model.text_type in RUN_THEIR_HEADS else 0


def _devices(flags: UserFlags) -> int | None:
    return 1 if flags.text("--split-mode") == "none" else len(flags.split) or None


def _cpu_layers(flags: UserFlags, model: Model) -> int | None:
    if not flags.has("--n-gpu-layers"):
        return None
    on_gpu = -1 if flags.text("--n-gpu-layers") in ("all", "auto") else flags.integer("--n-gpu-layers") or 0
    layers = model.shape.layers
    # The output layer is the first to go to the GPU.
    return 0 if on_gpu < 0 else min(layers, max(0, layers + prediction_layers(model) + 1 - on_gpu))


def _cpu_expert_layers(flags: UserFlags, model: Model) -> int | None:
    if not flags.has("--n-cpu-moe") or not model.shape.experts:
        return None
    if flags.arguments.has("--cpu-moe", "-cmoe"):
        return model.shape.layers
    return min(model.shape.layers, flags.count("--n-cpu-moe") or 0)


def _misuse(flag: str, text: str, expected: str, example: str) -> StokerError:
    return StokerError(
        "usage", f"{flag} is {text!r}, where {expected} belongs.", f"Write, say, {flag} {example}."
    )
