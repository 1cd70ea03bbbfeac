"""Hints for people who give vLLM's flags to `serve` itself."""

from launcher.backend import StokerError

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
}
PASS_ON = "put it after `--`, with --backend vllm before that"
# {number} is the flag's value, and {devices} a list of that many.
OURS = {
    "--max-model-len": "Write --context {number}.",
    "--max-num-seqs": "Write --concurrency {number}.",
    "--tensor-parallel-size": f"Write --devices {{devices}}. To fix how they are split, {PASS_ON}.",
    "--pipeline-parallel-size": f"Write --devices {{devices}}. To fix how they are split, {PASS_ON}.",
    "--data-parallel-size": f"Write --devices {{devices}}. To fix how they are split, {PASS_ON}.",
    "--gpu-memory-utilization": f"Size the cache with --cache-tokens N, or {PASS_ON}.",
    "--kv-cache-memory-bytes": f"Size the cache with --cache-tokens N, or {PASS_ON}.",
    "--num-gpu-blocks-override": f"Size the cache with --cache-tokens N, or {PASS_ON}.",
    "--kv-cache-dtype": "Write --cache-bits 8, or 16.",
    "--quantization": "Write --quantize 8bit, or 4bit. A checkpoint that is quantised already needs no flag.",
    "--served-model-name": "Write --name NAME.",
    "--api-key": "Write --api-key-file FILE, or set STOKER_API_KEY: other users can read a command line.",
    "--allowed-origins": "Write --allow-origin, with the origins separated by commas.",
    "--model": "Write the model without a flag: serve MODEL",
    "--download-dir": "Set HF_HUB_CACHE to that folder.",
    "--hf-token": "Set HF_TOKEN.",
    "--speculative-config": f"Write --draft MODEL for a draft model. For anything else, {PASS_ON}.",
    "--nnodes": "Write --nodes {number}.",
    "--master-addr": "Write --leader ADDRESS.",
    "--enable-auto-tool-choice": "Leave it out: tool calls are on if the model's template has them.",
}
WITHOUT_OURS = """
    --async-scheduling --attention-backend --block-size --compilation-config --cpu-offload-gb
    --disable-custom-all-reduce --disable-log-requests --disable-log-stats --distributed-executor-backend
    --enable-chunked-prefill --enable-expert-parallel --enable-lora --enable-prefix-caching --enforce-eager
    --generation-config --hf-overrides --limit-mm-per-prompt --load-format --lora-modules --max-logprobs
    --max-lora-rank --max-num-batched-tokens --no-enable-prefix-caching --reasoning-parser --rope-scaling
    --seed --swap-space --tokenizer --tokenizer-mode --tool-call-parser
""".split()
MOST_LISTED_DEVICES = 8


def explain(flag: str, number: int | None) -> StokerError | None:
    message = f"{flag} is a flag of vLLM, not of serve."
    flag = SHORT.get(flag, flag.replace("_", "-"))
    if flag not in (*OURS, *WITHOUT_OURS):
        return None
    devices = ",".join(map(str, range(number))) if number and number <= MOST_LISTED_DEVICES else "0,1,..."
    fix = OURS.get(flag, f"To pass it on, {PASS_ON}: serve MODEL --backend vllm -- {flag} ...")
    return StokerError("usage", message, fix.format(number=number or "N", devices=devices))
