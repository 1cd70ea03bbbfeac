"""How engines word each cause. `rules.Signature` explains the notation."""

from . import devices, formats, host, memory, models, software, weights

SIGNATURES = (
    *devices.SIGNATURES,
    *formats.SIGNATURES,
    *memory.SIGNATURES,
    *models.SIGNATURES,
    *software.SIGNATURES,
    *host.SIGNATURES,
    *weights.SIGNATURES,
)

# What engines say once they have loaded a model and serve it.
READY = """
    Application startup complete
    Uvicorn running on
    Starting vLLM API server * on http
    The server is fired up and ready to roll
    {text_generation_router|router server rs} * Connected $
    Daemon start success
    server is listening on
    all slots are idle
    llama runner started in
    server has started on ports
    Running on local URL
    {srv|llama_server} * listening on http
    runner.go * Server listening on
    main: model loaded $
    {llama_perf_context_print|llama_print_timings}: eval time
"""

# Lines that look like failures in healthy starts: probes for optional features, and fallbacks.
HARMLESS = """
    ld: cannot find {-laio|-lcufile}
    libaio.h: No such file or directory
    undefined symbol: cadam32bit_grad_fp32
    Could not load dynamic library
    {Failed to import Triton kernels|Failed to load image Python extension}
    {Could not import Flash Attention enabled models|Could not import Mamba}
    {Ignore import error|Error retrieving safetensors}
    {failed to|unable to} {allocate * pinned memory|mlock}
    {Converting|Downloading} PyTorch weights
    load_backend: failed to
    ERROR * Cannot use FA version
    {Could not detect ROCm GPU architecture|Could not import SGMV kernel|Unable to use Flash Attention V2}
    platform is not available because
    Some weights were not initialized from checkpoint
    {Unable to register|Attempting to register} * factory
    pip's dependency resolver does not currently take into account
    {excessive permission|owner mismatch} is ignored
    triton/autotune: No such file or directory
    Failed to load tokenizer * for {auto-detection|template detection}
    possible training context overflow
    Decode out of memory happened
    failed call to cuInit
    Will ignore error and continue
    mkdir -p failed for path * matplotlib
    # Advice that follows many unrelated errors.
    The process is killed by SIGKILL by OOM killer due to high memory usage
"""
