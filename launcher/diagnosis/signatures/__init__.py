"""How engines word each cause. `rules.Signature` explains the notation."""

from . import devices, formats, models, out_of_memory, software, system, weight_files

GROUPS = (devices, formats, out_of_memory, models, software, system, weight_files)
SIGNATURES = tuple(signature for group in GROUPS for signature in group.SIGNATURES)

# What engines say once they have loaded a model and serve it.
READY = """
    uvicorn       {Application startup complete|Uvicorn running on}
    vllm          Starting vLLM API server * on
    sglang        The server is fired up and ready to roll
    tgi           {text_generation_router|router server rs} * Connected $
    mindie        Daemon start success
    llama.cpp     {all slots are idle|main: model loaded $}
    llama.cpp     server is listening on
    llama.cpp     {listening on http|llama_perf_context_print: eval time}
    report        llama runner started in
    mii           server has started on ports
"""

# Lines that look like failures in healthy starts: probes for optional features, and fallbacks.
HARMLESS = """
    guess         ld: cannot find {-laio|-lcufile}
    guess         libaio.h: No such file or directory
    guess         undefined symbol: cadam32bit_grad_fp32
    guess         {Could not load dynamic library|Failed to load image Python extension}
    guess         failed call to cuInit
    vllm          {Failed to import Triton kernels|Error retrieving safetensors|Cannot use FA version}
    vllm          platform is not available because
    sglang        Ignore import error
    guess         Decode out of memory happened
    sglang        Some weights are not initialized from checkpoints
    tgi           Could not import {Flash Attention enabled models|Mamba}
    tgi           Converting PyTorch weights
    llama.cpp     {failed to allocate * pinned memory|failed to mlock|load_backend: failed to}
    nccl          NET/Plugin
    pip           pip's dependency resolver does not currently take into account
    hub           Will ignore error and continue
    guess         mkdir -p failed for path * matplotlib
    # Advice that follows many unrelated errors.
    guess         The process is killed by SIGKILL by OOM killer due to high memory usage
"""
