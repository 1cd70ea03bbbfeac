"""Hints for people who give llama-server's flags to `serve` itself."""

from launcher.backend import StokerError

from .server_flags import ALIASES, CHANGE_THE_PROMPT

LONG = {alias: flag for flag, aliases in ALIASES.items() for alias in aliases} | {
    "-m": "--model",
    "-mu": "--model-url",
    "-hf": "--hf-repo",
    "-hfr": "--hf-repo",
    "-hff": "--hf-file",
    "-hft": "--hf-token",
    "-a": "--alias",
    "-n": "--n-predict",
    "--predict": "--n-predict",
    "-sys": "--system",
    "-mm": "--mmproj",
    "-mg": "--main-gpu",
    "-cb": "--cont-batching",
    "--embeddings": "--embedding",
    "--reranking": "--rerank",
}
PASS_ON = "put it after `--`, with --backend llamacpp before that"
PLACED = "Leave it out: the plan puts on the GPU all that fits. --max-memory SIZE limits that."
CACHE_TYPE = f"Write --cache-bits 8, or 16. For another type, {PASS_ON}."
DEVICES = f"Write --devices 0,1,... To fix how they are split, {PASS_ON}."
# {number} is the flag's value.
OURS = {
    "--model": "Write the model without a flag: serve MODEL",
    "--model-url": "Write the model's address on the Hub without a flag: serve URL",
    "--hf-repo": "Write the model without a flag: serve OWNER/NAME, or serve OWNER/NAME:Q4_K_M",
    "--hf-file": "Write the file after the repository: serve OWNER/NAME:FILE.gguf",
    "--hf-token": "Set HF_TOKEN.",
    "--ctx-size": "Write --context {number}.",
    "--parallel": "Write --concurrency {number}.",
    "--n-gpu-layers": f"{PLACED} To fix the number, {PASS_ON}.",
    "--n-cpu-moe": f"{PLACED} To fix the number, {PASS_ON}.",
    "--cache-type-k": CACHE_TYPE,
    "--cache-type-v": CACHE_TYPE,
    "--device": DEVICES,
    "--main-gpu": DEVICES,
    "--split-mode": DEVICES,
    "--tensor-split": DEVICES,
    "--alias": "Write --name NAME.",
    "--spec-draft-model": "Write --draft MODEL.",
    "--spec-draft-hf": "Write --draft MODEL.",
    "--jinja": "Leave it out: the model's Jinja template is always used.",
    "--chat-template-file": "Write --chat-template FILE.",
    "--mmproj": "Leave it out: a projector beside the model's file is found.",
    "--flash-attn": f"Leave it out: flash attention is on where it works. To fix that, {PASS_ON}.",
    "--cont-batching": "Leave it out: batching is always continuous.",
    "--embedding": "Write --task embed, if the model's files do not say so.",
    "--rerank": "Write --task rerank, if the model's files do not say so.",
    "--temp": "Write --temperature X.",
    "--repeat-penalty": "Write --repetition-penalty X.",
    "--n-predict": "Write --max-tokens {number}.",
    "--system": "Write --system-prompt TEXT.",
    "--models-dir": "Write --on-demand, and name the folder's models.",
    "--models-max": "Write --on-demand: memory decides how many models stay loaded.",
    "--sleep-idle-seconds": "Write --idle-unload {number}.",
    "--metrics": "Leave it out: /metrics is always served.",
}
WITHOUT_OURS = """
    --override-tensor -ot --threads-batch -tb --no-kv-offload -nkvo --cache-reuse --context-shift --lora
    --mlock --no-context-shift --no-mmap --no-warmup --numa --override-kv --pooling --rope-freq-base
    --rope-scale --spec-type --swa-full --yarn-orig-ctx
""".split()


def explain(flag: str, number: int | None) -> StokerError | None:
    long_flag = LONG.get(flag, flag.replace("_", "-"))
    if long_flag not in (*OURS, *WITHOUT_OURS, *ALIASES, *CHANGE_THE_PROMPT):
        return None
    fix = OURS.get(long_flag, f"To pass it on, {PASS_ON}: serve MODEL --backend llamacpp -- {flag} ...")
    message = f"{flag} is a flag of llama.cpp, not of serve."
    return StokerError("usage", message, fix.format(number=number or "N"))
