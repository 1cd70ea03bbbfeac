"""Every setting, once: its flag, its STOKER_* variable and its key in a TOML file all come from here."""

import os
import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from platformdirs import user_cache_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    field_validator,
)
from pydantic_settings import NoDecode

from launcher.config.api_keys import ApiKey, parse_keys, read_keys
from launcher.files import absolute_path
from launcher.model_names import GGUF_TYPE
from launcher.units import KIB, MIB, Bytes, parse_size

Dtype = Literal["bfloat16", "float16", "float32"]
Task = Literal["generate", "embed", "rerank"]
Hub = Literal["huggingface", "modelscope"]
Preference = Literal["balanced", "speed", "throughput", "quality"]

LEAST_MAX_MEMORY = Bytes(16 * MIB)
QUANTIZE_STEPS = ("8bit", "6bit", "5bit", "4bit", "none")
TOKEN_COUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([km])", re.I | re.A)
NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")
DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "auto": None}
DTYPE_ALIASES |= {"fp32": "float32", "float": "float32"}


class Tag(Enum):
    """Marks a setting. One with a tag of the first four has a flag, under that heading of --help."""

    PLANNING = "Planning"
    DEFAULTS = "Defaults for requests"
    SERVING = "Serving"
    DEADLINE = "Deadlines"
    ONE_MODEL = "cannot be given for several models at once"
    GENERATION = "given for several models, it skips those that embed or rerank"


def _setting(default: object, description: str, *tags: Tag, **limits: Any) -> Any:
    field = Field(default, description=description, **limits)
    field.metadata.extend(tags)
    return field


def _default(description: str, **limits: Any) -> Any:
    """A setting that fills the field of the same name, in a request that leaves it out."""
    return _setting(None, description, DEFAULTS, GENERATION, **limits)


def _lower_case(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return DTYPE_ALIASES.get(word, word)


def _split_at_commas(value: object) -> object:
    if isinstance(value, str | int):
        return [part.strip() for part in str(value).split(",")]
    return value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _token_count(value: object) -> object:
    """32k is 32768, and 1m is 1024k."""
    if not isinstance(value, str) or not re.search(r"[a-z]", value, re.I):
        return value
    found = TOKEN_COUNT.fullmatch(value.strip())
    if not found:
        raise ValueError("Give a number of tokens, such as 8192 or 32k")
    return round(float(found[1]) * (KIB if found[2] in "kK" else MIB))


def _quantization(value: object) -> str | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if text in QUANTIZE_STEPS:
        return text
    if re.fullmatch(GGUF_TYPE, text):
        return text.upper().replace("FP16", "F16").replace("FP32", "F32")
    raise ValueError(f"Give {', '.join(QUANTIZE_STEPS)}, or a GGUF type such as Q4_K_M")


def _plain_text(text: str) -> str:
    if NOT_TEXT.search(text):
        raise ValueError("Give UTF-8 text without control characters")
    return text


def _memory_size(value: object) -> Bytes:
    amount = parse_size(str(value))
    if amount is None or amount < LEAST_MAX_MEMORY:
        raise ValueError(f"Give a size of {LEAST_MAX_MEMORY} or more with its unit, such as 12GiB or 8.5GB")
    return amount


def _memory_size_or_zero(value: object) -> Bytes:
    return Bytes(0) if parse_size(str(value)) == 0 else _memory_size(value)


AnyCase = BeforeValidator(_lower_case)
CommaSeparated = BeforeValidator(_split_at_commas)
MayBePath = BeforeValidator(_path_as_text)
MayHaveUnit = BeforeValidator(_token_count)
OtherModel = Annotated[str, Field(min_length=1), MayBePath]
AbsolutePath = Annotated[Path, AfterValidator(absolute_path)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
MemorySize = Annotated[int, PlainValidator(_memory_size)]
MemorySizeOrZero = Annotated[int, PlainValidator(_memory_size_or_zero)]
PLANNING, DEFAULTS, SERVING, DEADLINE, ONE_MODEL, GENERATION = Tag


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


class ModelSettings(_Record):
    """Which model to serve, and how. Each of the [[models]] may have its own."""

    model: Annotated[str | None, MayBePath] = _setting(None, "The model, if the command names none.")
    prefer: Annotated[Preference | None, AnyCase] = _setting(
        None,
        "balanced, speed, throughput or quality. Default: quality on a data-centre card, else balanced.",
        PLANNING,
    )
    backend: Annotated[str | None, AnyCase] = _setting(None, "Use this engine, or refuse.", PLANNING)
    dtype: Annotated[Dtype | None, AnyCase] = _setting(None, "bfloat16, float16 or float32.", PLANNING)
    context: Annotated[int, Field(ge=16), MayHaveUnit] | None = _setting(
        None, "The context length, such as 32k. Default: the model's, at most 32768.", PLANNING, GENERATION
    )
    concurrency: int = _setting(
        8, "Requests that generate at once. A large GPU gets more.", PLANNING, GENERATION, ge=1, le=1024
    )
    cache_tokens: Annotated[int, Field(ge=16, le=2**31), MayHaveUnit] | None = _setting(
        None,
        "Tokens in the shared KV cache. Default: concurrency x context, if it fits.",
        PLANNING,
        GENERATION,
    )
    quantize: Annotated[str, PlainValidator(_quantization)] | None = _setting(
        None,
        "8bit, 6bit, 5bit, 4bit, none, or a GGUF type such as Q4_K_M. Default: by --prefer and the memory.",
        PLANNING,
        GENERATION,
    )
    cache_bits: int | None = _setting(
        None, "8 or 16, for the KV cache. Default: 8 only when the model would not fit.", PLANNING, GENERATION
    )
    devices: Annotated[tuple[int, ...] | None, NoDecode, CommaSeparated] = _setting(
        None, "Use exactly these accelerators, such as 0,1, as `serve doctor` numbers them.", PLANNING
    )
    max_memory: MemorySize | None = _setting(
        None, "The most memory to take of each device, such as 12GiB. Several models share it.", PLANNING
    )
    hub: Annotated[Hub, AnyCase] = _setting(
        "huggingface", "Where a plain OWNER/NAME comes from: huggingface or modelscope.", PLANNING
    )
    revision: str | None = _setting(None, "Branch, tag or commit on the hub.", PLANNING, ONE_MODEL)
    name: str | None = _setting(None, "The model's name in the API.", PLANNING, ONE_MODEL, min_length=1)
    task: Annotated[Task | None, AnyCase] = _setting(
        None, "generate, embed or rerank. Default: as the model's files say.", PLANNING
    )
    base: OtherModel | None = _setting(
        None, "The model to merge an adapter into. Default: the one it names.", PLANNING, ONE_MODEL
    )
    base_revision: str | None = _setting(None, "The base's branch, tag or commit.", PLANNING, ONE_MODEL)
    chat_template: AbsolutePath | None = _setting(None, "Use this Jinja chat template.", PLANNING, GENERATION)
    draft: OtherModel | None = _setting(
        None, "A draft model for speculative decoding, with the same tokenizer.", PLANNING, GENERATION
    )
    draft_revision: str | None = _setting(None, "The draft's branch, tag or commit.", PLANNING, GENERATION)
    no_speculation: bool = _setting(False, "Turn off speculative decoding.", PLANNING)
    engine_python: AbsolutePath | None = _setting(None, "Run the engine with this Python.", PLANNING)
    image: str | None = _setting(None, "The container image, for an engine that runs in one.", PLANNING)
    engine_args: tuple[str, ...] = _setting(
        (), "Passed on to the engine: the arguments after `--`.", ONE_MODEL
    )
    system_prompt: Annotated[str, AfterValidator(_plain_text)] | None = _setting(
        None, "The system prompt of a chat that brings none.", DEFAULTS, GENERATION
    )
    temperature: float | None = _default("The sampling temperature; 0 is greedy.", ge=0, le=100)
    top_p: float | None = _default("Sample from this share of the probability.", gt=0, le=1)
    top_k: int | None = _default("Sample from this many tokens; 0 is all.", ge=0, lt=2**31)
    min_p: float | None = _default("Skip tokens below this share of the likeliest.", ge=0, le=1)
    repetition_penalty: float | None = _default("Over 1, repeated tokens are less likely.", ge=0.01, le=100)
    presence_penalty: float | None = _default("OpenAI's presence penalty.", ge=-2, le=2)
    frequency_penalty: float | None = _default("OpenAI's frequency penalty.", ge=-2, le=2)
    max_tokens: Annotated[int, Field(ge=1, lt=2**31), MayHaveUnit] | None = _default("The longest reply.")
    truncate: bool = _setting(False, "Cut an embedder's or a reranker's long input to the context.", DEFAULTS)
    idle_unload: Seconds | None = _setting(
        None, "Unload a model after this many seconds without a request. The next one loads it.", SERVING
    )
    pin: bool = _setting(False, "Load the model at the start, and never unload it to make room.", SERVING)
    attach: str | None = _setting(None, "Serve the engine that already runs at this URL.", SERVING, ONE_MODEL)
    stall_timeout: Seconds = _setting(
        120, "Seconds without progress after which a step is stopped.", DEADLINE
    )
    start_timeout: Seconds = _setting(1800, "Seconds for a start, without downloads and builds.", DEADLINE)

    @field_validator("devices")
    @classmethod
    def _distinct(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value is not None and (not value or min(value) < 0 or len(set(value)) < len(value)):
            raise ValueError("Give each device's number once, as in 0,1")
        return value

    @field_validator("cache_bits")
    @classmethod
    def _eight_or_sixteen(cls, value: int | None) -> int | None:
        if value not in (None, 8, 16):
            raise ValueError("Give 8 or 16")
        return value

    @property
    def gguf_type(self) -> str | None:
        """`quantize`, if it names a GGUF type and not a number of bits."""
        return None if self.quantize in QUANTIZE_STEPS else self.quantize

    @property
    def asked_concurrency(self) -> int | None:
        """`concurrency`, or None if the user left it to the plan."""
        return self.concurrency if "concurrency" in self.model_fields_set else None


class Policy(_Record):
    """What Stoker may do unasked. Each of the [[models]] may have its own."""

    trust_remote_code: bool = _setting(False, "Run the Python code that comes with the model.", PLANNING)
    trusted_publishers: Annotated[tuple[str, ...], NoDecode, CommaSeparated] = _setting(
        (), "Publishers whose quantised copies may be taken like the owner's, separated by commas.", PLANNING
    )
    strict: bool = _setting(False, "Refuse to quantise, offload to the CPU or change engines.", PLANNING)
    force: bool = _setting(False, "Override a refusal that is only a prediction.", PLANNING)
    no_install: bool = _setting(False, "Refuse instead of installing an engine.", PLANNING)
    from_source: bool = _setting(False, "Build the engine, even if a prebuilt one would do.", PLANNING)
    offline: bool = _setting(False, "Use no network: cached models and installed engines only.", PLANNING)

    @field_validator("trusted_publishers")
    @classmethod
    def _owners_only(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(filter(None, value))
        if not all(re.fullmatch(r"\w[\w.-]*", name, re.A) for name in names):
            raise ValueError("Give the part of a model's name before the slash, as in unsloth,bartowski")
        return names


class ServerSettings(_Record):
    """The machine, the port and the folders, which all the models of one server share."""

    models: tuple[dict[str, Any], ...] = _setting(
        (), "Several models: a `[[models]]` table for each, with its `model` and its own settings."
    )
    kubernetes: dict[str, Any] = _setting({}, "A `[kubernetes]` table with the options of `serve k8s`.")
    nodes: int = _setting(1, "Spread the model over this many machines.", PLANNING, ge=1, le=64)
    profile: Annotated[str | None, MayBePath] = _setting(
        None, "Plan for NAME[:COUNT] or a profile file, not this machine. `plan` also takes all.", PLANNING
    )
    host: str = _setting("127.0.0.1", "Address to listen on.", SERVING, min_length=1)
    port: int = _setting(8000, "Port to listen on; 0 takes a free one.", SERVING, ge=0, le=65535)
    on_demand: bool = _setting(
        False, "Also serve every model of `serve list`. A request loads it, and idle ones make room.", SERVING
    )
    allow_pull: bool = _setting(False, "Let clients download models, through /api/pull.", SERVING)
    allow_delete: bool = _setting(False, "Let clients delete downloads, through /api/delete.", SERVING)
    state_memory: MemorySizeOrZero | None = _setting(
        None, "Main memory for unloaded models' conversations, or 0. Default: an eighth of it.", SERVING
    )
    state_folder: AbsolutePath | None = _setting(
        None, "Keep those conversations here instead, also across restarts. They hold prompts.", SERVING
    )
    state_folder_size: MemorySize | None = _setting(
        None, "The most to keep in --state-folder. Default: 16GiB.", SERVING
    )
    api_key: SecretStr | None = _setting(None, "The key that clients must send.")
    api_key_file: AbsolutePath | None = _setting(
        None, "Read the keys that clients may send from here, again when it changes.", SERVING
    )
    no_auth: bool = _setting(False, "Listen beyond loopback without a key.", SERVING)
    allow_origin: Annotated[tuple[str, ...], NoDecode, CommaSeparated] = _setting(
        (), "Web origins that may call the server (CORS), separated by commas.", SERVING
    )
    allow_host: Annotated[tuple[str, ...], NoDecode, CommaSeparated] = _setting(
        (), "More names by which clients may reach a server on loopback, separated by commas.", SERVING
    )
    allow_image_urls: bool = _setting(False, "Fetch the image URLs and paths that clients name.", SERVING)
    log_prompts: bool = _setting(False, "Log all the engine's output, which may quote clients.", SERVING)
    node_rank: int | None = _setting(None, "This machine's number among --nodes; 0 serves.", SERVING, ge=0)
    leader: str | None = _setting(None, "The address of node 0.", SERVING)
    log_format: Annotated[Literal["text", "json"], AnyCase] = _setting(
        "text", "text, or json for log collectors."
    )
    lock_timeout: Seconds = _setting(600, "Seconds to wait for a lock that another process holds.", DEADLINE)
    drain_timeout: Seconds = _setting(30, "Seconds that running requests get to finish on a stop.", DEADLINE)
    home: AbsolutePath = Field(
        default_factory=lambda: user_cache_path("stoker"), description="Holds everything that Stoker writes."
    )
    shared_home: AbsolutePath | None = _setting(
        None, "A second, read-only STOKER_HOME whose engines are used too."
    )

    @field_validator("models", mode="before")
    @classmethod
    def _tables(cls, value: object) -> object:
        if isinstance(value, list | tuple) and all(isinstance(table, dict) for table in value):
            return value
        raise ValueError('Write [[models]] and then model = "...", for each model')

    @property
    def is_follower(self) -> bool:
        """Whether this is a node that computes for the first one, and has no API of its own."""
        return self.nodes > 1 and bool(self.node_rank)

    def api_keys(self) -> tuple[ApiKey, ...]:
        """The keys that a server accepts."""
        if self.api_key_file:
            return read_keys(self.api_key_file)
        text = self.api_key.get_secret_value() if self.api_key else ""
        return parse_keys(text, "STOKER_API_KEY or api_key") if text.strip() else ()

    def key(self) -> str | None:
        """The key that Stoker's own clients send, which is the first."""
        keys = self.api_keys()
        return keys[0].secret if keys else None


def as_dtype(word: str | None) -> Dtype | None:
    """The dtype that a word such as "half" stands for; None for any other word."""
    name = DTYPE_ALIASES.get(word or "", word)
    return next((dtype for dtype in get_args(Dtype) if dtype == name), None)
