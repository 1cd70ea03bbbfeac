"""Every cause of a failure, in one table. diagnosis/signatures has the words in which logs show them."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import partial
from typing import Literal

Scope = Literal["engine", "model", "host"]  # whose fault it is; only an engine's makes Stoker try the next


class ExitCode(IntEnum):
    USAGE = 2
    REFUSED = 3
    ENGINE_FAILED = 4
    DEADLINE = 5


class Remedy(Enum):
    """What is tried on the same engine, after a failed start."""

    RETRY = "start again"
    SAFER_DTYPE = "a safer dtype"
    SHORTER_CONTEXT = "half the context"
    LESS_MEMORY = "less cache or context"


@dataclass(frozen=True)
class Cause:
    scope: Scope
    id: str
    summary: str
    fix: str
    rank: int = 12  # when every engine refuses, the lowest came closest to running
    remedy: Remedy | None = None
    exit_code: ExitCode | None = None  # None: 3 for a refusal, 4 when a process failed
    varies_by_engine: bool = False  # in a start it counts as the engine's, since another may not meet it


_engine = partial(Cause, "engine")
_model = partial(Cause, "model")
_host = partial(Cause, "host")
_ANOTHER_ENGINE = "Choose another engine with --backend."
_READ_THE_LOG = "The log has the whole output; -v shows it as it comes."
_PREPARE = "Convert it with `serve prepare MODEL`, and serve the result."

_ALL = (
    _engine(
        "engine-not-installed",
        "The engine is missing, and installing it was forbidden or not asked for.",
        "Run `serve install ENGINE`.",
        rank=2,
    ),
    _engine(
        "out-of-memory",
        "The accelerator ran out of memory.",
        "Stop other programs that use it, lower --context, use --quantize 8bit or 4bit, or spread the "
        "model over more cards with --devices.",
        rank=3,
        remedy=Remedy.LESS_MEMORY,
    ),
    _engine(
        "parallel-indivisible",
        "The model cannot be split evenly over this number of devices.",
        "Give --devices a number of cards that divides the model's attention heads and, if it is quantised, "
        "leaves whole groups on each card. If one card fails too, choose another engine with --backend.",
        rank=5,
    ),
    _engine(
        "dtype-overflow",
        "The model produced NaN or infinite values, which usually means that float16 overflowed.",
        "Use --dtype bfloat16 or --dtype float32. If that does not help, the weights are damaged.",
        rank=6,
        remedy=Remedy.SAFER_DTYPE,
    ),
    _engine(
        "sanity-doubtful",
        "The model runs, but fails the sanity check.",
        "Check that its config, tokenizer and weights belong together, or get it again. Without --strict it "
        "is served with a warning.",
    ),
    _engine(
        "dtype-unsupported",
        "The device or the engine cannot compute in the model's data type.",
        "Use --dtype float16 on a device without bfloat16, or --dtype float32 where float16 is refused too.",
        rank=7,
        remedy=Remedy.SAFER_DTYPE,
    ),
    _engine(
        "dependency-conflict",
        "A package or library that the engine needs is missing or has the wrong version.",
        "Reinstall the engine in an environment of its own, or choose another with --backend. "
        "`serve doctor` shows each engine's state.",
        rank=8,
    ),
    _engine(
        "quantization-unsupported",
        "The engine cannot run this kind of quantisation on this device.",
        "Choose another engine with --backend, or serve the unquantised model with --quantize 8bit or 4bit.",
        rank=9,
    ),
    _engine(
        "sampling-unsupported",
        "The engine cannot follow one of the settings' defaults for requests.",
        "Leave that setting out, or choose another engine with --backend.",
        rank=9,
    ),
    _engine(
        "driver-too-old",
        "The GPU driver is older than the engine's runtime needs, or does not match its libraries.",
        "Upgrade the driver and reboot, or use an engine built for an older CUDA. "
        "`serve doctor` shows the driver's version.",
        rank=10,
    ),
    _engine(
        "architecture-unsupported",
        "This version of the engine does not know the model's architecture, or a tensor or key of it.",
        "Upgrade the engine, or choose another with --backend. If a training tool saved the model, save it "
        "again under the original's tensor names.",
        rank=11,
    ),
    _engine(
        "format-unsupported",
        "The engine does not read this file format, or this version of it.",
        "Choose another engine with --backend, or serve another copy of the model.",
        rank=13,
    ),
    _engine(
        "draft-unsupported",
        "The engine cannot use this draft model for speculative decoding.",
        "Leave out --draft, or choose another engine with --backend.",
        rank=13,
    ),
    _engine(
        "draft-mismatch",
        "The draft model has another vocabulary than the model.",
        "Give --draft a smaller model of the same family, or leave it out.",
        rank=4,
    ),
    _engine(
        "device-unsupported",
        "This build of the engine does not support the chip.",
        "Choose another engine with --backend, or install a build made for this chip. "
        "`serve doctor` shows which engines can run here.",
    ),
    _engine(
        "device-not-visible",
        "The engine cannot see the accelerator that it was told to use.",
        "Check the driver with `serve doctor`, and the numbers given to --devices. A container needs the "
        "vendor's container toolkit, and a pod its runtime class and a GPU request.",
    ),
    _engine(
        "gpu-device-lost",
        "The GPU hung, faulted or was reset while the engine used it.",
        "Upgrade the driver and its firmware, lower --context, or choose another engine with --backend. "
        "`dmesg` shows what the driver saw.",
    ),
    _engine(
        "gpu-link-failed",
        "The cards could not exchange data with each other.",
        "Set NCCL_P2P_DISABLE=1 on NVIDIA or AMD cards, or give --devices one card. "
        "NCCL_DEBUG=INFO shows which step failed.",
    ),
    _engine(
        "wsl-pinned-memory",
        "The engine needs pinned host memory, which it turns off under WSL2.",
        "Run `wsl --update`, or choose another engine with --backend.",
    ),
    _engine(
        "context-too-long",
        "The context is longer than the model allows or than the KV cache can hold.",
        "Lower --context, or make room for the cache with --quantize or more --devices. "
        "If one request was too long, shorten it.",
        remedy=Remedy.SHORTER_CONTEXT,
    ),
    _engine(
        "jit-lock-stale",
        "The engine is waiting on a kernel build lock, most likely one that a dead process left behind.",
        "Stop the engine, run `serve locks --clean` and start again. `serve "
        "guard -- COMMAND` protects any other program from the same wait.",
        remedy=Remedy.RETRY,
    ),
    _engine(
        "jit-build-failed",
        "The engine could not compile its kernels.",
        "Install a C++ compiler, ninja, Python's headers and a toolkit that matches torch and is new enough "
        "for the card (`serve doctor` shows what is wrong). If Triton or the driver's own compiler failed, "
        "upgrade it. Or choose an engine that compiles nothing with --backend.",
    ),
    _engine(
        "kernel-download-failed",
        "The engine could not download the kernels that it fetches at its first start.",
        "Check the network and HTTPS_PROXY, or choose kernels that come with the engine, as "
        "`-- --moe-backend triton` does for experts. Or choose another engine with --backend.",
    ),
    _engine(
        "weights-shared-tensors",
        "The checkpoint's tensors share storage, which the engine's conversion to safetensors refuses.",
        _PREPARE,
    ),
    _engine(
        "env-collision",
        "A variable that Kubernetes sets for a Service has the name of one of the engine's settings.",
        "Set `enableServiceLinks: false` on the pod, or rename the Service.",
    ),
    _engine("engine-not-found", "The engine is missing, and Stoker cannot install it.", _ANOTHER_ENGINE),
    _engine("engine-too-old", "The installed release runs only if Stoker edits its files.", "Upgrade it."),
    _engine("install-damaged", "An engine's install has lost files.", "Run `serve install ENGINE`."),
    _engine("install-failed", "Setting up Stoker or an engine failed.", _READ_THE_LOG),
    _engine("conversion-failed", "The engine's converter could not convert the model.", _ANOTHER_ENGINE),
    _engine("command-failed", "A program could not be run.", "Check that it is installed, and may be run."),
    _engine("engine-failed", "The engine failed, and its output shows no known cause.", _READ_THE_LOG),
    _engine(
        "start-timeout",
        "The engine was not ready within --start-timeout.",
        _READ_THE_LOG,
        exit_code=ExitCode.DEADLINE,
    ),
    _model(
        "model-not-found",
        "There is no model with this name, revision or path.",
        "Check the spelling. A private repository needs HF_TOKEN, and a container needs the folder mounted.",
    ),
    _model(
        "model-gated",
        "The model is gated, or the access token was refused.",
        "Accept the licence on the model's page, and set HF_TOKEN to a valid token of that account.",
    ),
    _model("config-invalid", "A config file is not usable.", "Restore the model's original config.json."),
    _model(
        "weights-corrupt",
        "A file of the model is truncated, damaged or does not match its configuration.",
        "Delete the file and download it again. In a git clone, run `git lfs pull`.",
    ),
    _model(
        "weights-changed",
        "A file of weights was overwritten while the engine used it.",
        "Write new weights to another name, and rename them into place.",
    ),
    _model(
        "weights-missing",
        "The model lacks files or tensors that it needs.",
        "Download the whole model again. If it is only an adapter, `serve ADAPTER` merges it into its base. "
        "If a GGUF file lacks only its last layer, convert the model again without its prediction heads.",
    ),
    _model(
        "adapter-unsupported",
        "The adapter is of a kind that cannot be merged into weights, or that Stoker does not merge.",
        "Merge it with peft's merge_and_unload if peft can, and serve the result.",
    ),
    _model(
        "base-mismatch",
        "The adapter does not fit its base, or nothing can be merged into the base's weights.",
        "Give --base the model that the adapter was trained on, in 16 bits.",
    ),
    _model(
        "merge-failed",
        "peft could not merge the adapter.",
        "Check that it loads with peft's PeftModel.from_pretrained, and save it again.",
    ),
    _model("weights-non-tensor", "A pickled checkpoint holds objects that are not tensors.", _PREPARE),
    _model(
        "remote-code-required",
        "The model needs its own Python code, and running that code was not allowed.",
        "Read the code in the model's repository and, if you trust it, add --trust-remote-code.",
        varies_by_engine=True,
    ),
    _model(
        "chat-template-missing",
        "The tokenizer has no chat template, so chat requests cannot be formatted.",
        "Use /v1/completions, serve the model's instruction-tuned variant, or give a template with "
        "--chat-template.",
        rank=2,
        varies_by_engine=True,
    ),
    _model(
        "tokenizer-broken",
        "The model's tokenizer or chat template is missing, damaged or written for another library.",
        "Download the tokenizer files again, taking them from the base model if there are none, or choose "
        "another engine with --backend.",
        varies_by_engine=True,
    ),
    _host(
        "disk-full",
        "The disk is full, or a quota is used up.",
        "Free some space (`serve cache` shows what Stoker holds), or move STOKER_HOME or HF_HOME.",
        rank=1,
        exit_code=ExitCode.REFUSED,
    ),
    _host(
        "host-out-of-memory",
        "The machine or the container ran out of system memory.",
        "Free memory or raise the container's limit, use --quantize 8bit or 4bit, or choose a smaller model.",
        rank=3,
        remedy=Remedy.LESS_MEMORY,
        varies_by_engine=True,
    ),
    _host(
        "killed",
        "A download, install or conversion was ended by a signal from outside.",
        "If nobody killed it, memory ran out (see `dmesg`): free some, or raise the container's limit.",
    ),
    _host(
        "stalled",
        "A process made no progress for --stall-timeout.",
        "Check the network and the disk, or raise --stall-timeout. The log has the whole output.",
        exit_code=ExitCode.DEADLINE,
        varies_by_engine=True,
    ),
    _host(
        "lock-timeout",
        "Another process held a lock for longer than --lock-timeout.",
        "Let it finish, stop it, or raise --lock-timeout.",
        exit_code=ExitCode.DEADLINE,
    ),
    _host(
        "permission-denied",
        "A path that is needed may not be read or written.",
        "Correct the permissions, or point HOME, STOKER_HOME and HF_HOME at folders that you can write to.",
        exit_code=ExitCode.REFUSED,
    ),
    _host(
        "shm-too-small",
        "There is too little shared memory in /dev/shm for the engine's processes.",
        "Give the container at least 1 GB of shared memory or the host's IPC namespace. In "
        "Kubernetes, mount an emptyDir with `medium: Memory` at /dev/shm.",
        varies_by_engine=True,
    ),
    _host(
        "port-in-use",
        "Another process holds a port that the engine needs.",
        "Stop that process, which is often an earlier run of the engine, or choose another port.",
        remedy=Remedy.RETRY,
        varies_by_engine=True,
    ),
    _host(
        "bind-address",
        "The engine was told to listen on an address that this machine or container does not have.",
        "Listen on 127.0.0.1, on 0.0.0.0 or on an address that `ip address` lists. A container that must "
        "use the host's address needs the host's network.",
        varies_by_engine=True,
    ),
    _host(
        "probe-killed",
        "The engine was stopped from outside, most likely by a health probe that gave up on it.",
        "Give the pod a startup probe whose failureThreshold allows well over the real start-up time.",
    ),
    _host(
        "hub-unreachable",
        "The model hub cannot be reached, and the model is not in the cache.",
        "Check the network and HTTPS_PROXY, set HF_ENDPOINT to a mirror, or give a model's folder.",
    ),
    _host(
        "index-unreachable",
        "The package index cannot be reached, so no engine can be installed.",
        "Check the network and HTTPS_PROXY, or set PIP_INDEX_URL to a mirror.",
    ),
    _host(
        "download-corrupt",
        "A file never arrived with the hash that the Hub lists.",
        "A proxy or mirror may be changing it: try without HF_ENDPOINT and HTTPS_PROXY.",
    ),
    _host(
        "no-ranges",
        "The Hub's mirror does not support range requests.",
        "Download the model, and serve that.",
    ),
    _host("io-error", "A file could not be read or written.", "Check the path, and the disk that it is on."),
    _host(
        "compiler-missing",
        "The engine must be built, and there is no C++ compiler.",
        "Run `xcode-select --install` on a Mac, or `sudo apt install g++`.",
    ),
    _host("toolkit-mismatch", "The CUDA toolkit is missing, or does not match torch.", "See `serve doctor`."),
    _host(
        "container-runtime-missing",
        "The engine needs docker or podman.",
        "Install one, with the NVIDIA Container Toolkit.",
    ),
    _host(
        "auth-required",
        "The server would listen beyond loopback without a key.",
        "Set STOKER_API_KEY or --api-key-file, or add --no-auth.",
    ),
    _host(
        "output-exists",
        "--out holds files that Stoker did not write, or that have changed since.",
        "Give --out a new folder.",
    ),
    _host(
        "request-refused",
        "The server refused a request from `serve chat` or `serve launch`.",
        "Try again shortly.",
    ),
    _host(
        "model-in-use", "A running engine or download uses the model's files.", "Stop it with `serve stop`."
    ),
    _host(
        "model-not-ours",
        "The model's files belong to the user or to another program, so Stoker does not remove them.",
        "Remove them with the program that fetched them.",
    ),
    _host("agent-not-installed", "The coding agent is not on the PATH.", "Install it."),
    _model(
        "model-unsuitable",
        "The model cannot chat or call tools, or its context cannot hold the agent's prompt.",
        "Choose another model, or a larger --context.",
    ),
    _host("server-not-found", "No such server is running.", "`serve ps` lists the servers."),
    _host("usage", "A flag, setting or profile is wrong.", "See `serve --help`.", exit_code=ExitCode.USAGE),
)
CAUSES = {cause.id: cause for cause in _ALL}


def find_cause(id: str) -> Cause:
    """An outside backend may name a cause of its own, which counts as an engine's failure."""
    return CAUSES.get(id, CAUSES["engine-failed"])
