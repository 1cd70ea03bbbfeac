"""Running out of room: on the accelerator, in the cache, on the host and in shared memory."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "out-of-memory",
        clear="""
            torch         {CUDA out of memory|torch.OutOfMemoryError|torch.cuda.OutOfMemoryError}
            report        {CUDA error:|CUDA runtime error:|HIP|XPU|MPS backend} out of memory
            torch_npu     {NPU out of memory|ACL_ERROR_RT_MEMORY_ALLOCATION|EL0004}
            cuda          cudaErrorMemoryAllocation
            torch         {CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED|HIPBLAS_STATUS_ALLOC_FAILED}
            rocm          {hipErrorOutOfMemory|HSA_STATUS_ERROR_OUT_OF_RESOURCES}
            vulkan        {ErrorOutOfDeviceMemory|VK_ERROR_OUT_OF_DEVICE_MEMORY}
            sycl          UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
            llama.cpp     {cudaMalloc failed|aclrtMalloc * failed|can't allocate * of memory on device}
            report        {kIOGPUCommandBufferCallbackErrorOutOfMemory|NvMapMemAllocInternalTagged * error 12}
            vllm          Free memory on device * is less than desired
            vllm          {No available memory for the cache blocks|exceeds available Mamba cache blocks}
            sglang        {Not enough memory * mem-fraction-static|Loaded weights leave no GPU memory}
            mindie        {warm_up|Warmup failed *} out of memory
            transformers  Some modules are dispatched on the CPU or the disk
            lmdeploy      No enough gpu memory
            deepspeed     Insufficient memory to allocate KV
            ollama        reported out-of-memory during startup
        """,
        likely="""
            torch         {error|failed} * out of memory
            tgi           Not enough memory to handle
            nccl          Failed to CUDA calloc
            mindie        Num_npu_blocks must be non-negative
            lmdeploy      No enough free memory blocks
            llama.cpp     Device memory allocation of size * failed
            llama.cpp     Requested preallocation size is too large
            llama.cpp     failed to allocate {compute buffers|compute pp buffers|buffer of size|Metal buffer}
            vllm          Try {increasing|lowering} * gpu_memory_utilization
            sglang        {The memory capacity is unbalanced|not enough GPU memory}
            ollama        unable to load full model on GPU
            mlx           metal::malloc
            report        trying to offload the whole model to the disk
            report        NVML_SUCCESS == r INTERNAL ASSERT FAILED & CUDACachingAllocator
            sycl          UR_RESULT_ERROR_OUT_OF_RESOURCES
            report        PI_ERROR_OUT_OF_RESOURCES
        """,
        generic="""
            guess         {OOM|OutOfMemoryError}
            guess         {not enough|insufficient} * {memory|VRAM}
            guess         {failed to|unable to|could not} allocate
        """,
        weak="""
            llama.cpp     {unable|failed} to allocate * buffer
            # cuBLAS takes its workspace outside torch's pool, so it is the first to find the card full.
            report        CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate
        """,
    ),
    Signature(
        "context-too-long",
        decisive="""
            report        {failed to allocate buffer for kv cache|llama_kv_cache_init() failed}
        """,
        clear="""
            vllm          larger than the maximum number of tokens that can be stored in KV cache
            vllm          {To serve at least one request|larger than the available KV cache memory}
            vllm          is greater than the derived max_model_len
            vllm          max_num_batched_tokens * is smaller than max_model_len
            sglang        is greater than the derived context_length
            tgi           {max_total_tokens|max_batch_prefill_tokens} must be
            tgi           Not enough memory to handle max_total_tokens
            mindie        maxPrefillTokens should not be less than maxInputTokenLen
        """,
        # A server outlives one request that is too long, so any other error matters more.
        likely="""
            vllm          {maximum context length is|is longer than the maximum model length}
            vllm          {max_completion_tokens is too large|max_tokens must be at least 1, got}
            sglang        exceeds the {maximum allowed length|model's maximum context length}
            report        is longer than the model's context length
            llama.cpp     {exceeds the available context size|context size has been exceeded}
            llama.cpp     {prompt is too long|exceed_context_size_error|input * is too large to process}
            ollama        exceeds the context length
            tgi           {inputs tokens + max_new_tokens must be|inputs must have less than * tokens}
            lmdeploy      {context_length_exceeded|INPUT_LENGTH_ERROR|exceeds session_len}
            mindie        input ids length cannot be greater than
        """,
        generic="""
            guess         {prompt|input|request} * {longer than|too long}
            guess         {exceeds * context|exceeds * max_model_len|context length is only}
        """,
        weak="""
            torch         index out of range in self & Token indices sequence length is longer
            cuda          device-side assert & Token indices sequence length is longer
        """,
        warning="""
            vllm          Input prompt * is too long and exceeds
        """,
    ),
    Signature(
        "host-out-of-memory",
        decisive="""
            report        {Out of memory: Killed process|Memory cgroup out of memory}
            report        Killed signal terminated program
        """,
        clear="""
            report        {Reason: OOMKilled|invoked oom-killer|node running low on memory}
            report        {The node was low on resource: memory|The paging file is too small}
            report        requires more system memory
            torch         DefaultCPUAllocator: can't allocate memory
            report        DefaultCPUAllocator: not enough memory
            llama.cpp     failed to allocate buffer of size & ggml_backend_cpu_buffer_type_alloc_buffer
            llama.cpp     can't allocate * of memory on host
            vllm          Too large swap space
            tokenizers    memory allocation of * bytes failed
        """,
        likely="""
            vulkan        {ErrorOutOfHostMemory|VK_ERROR_OUT_OF_HOST_MEMORY}
            sycl          UR_RESULT_ERROR_OUT_OF_HOST_MEMORY
            libc          Cannot allocate memory
            sentencepiece std::bad_alloc
            numpy         {MemoryError $|ArrayMemoryError}
            report        OOMKilled & !OOMKilled: false
            llama.cpp     GGML_ASSERT * mem_buffer != NULL
            vllm          Available memory on node * is less than
        """,
        # SIGKILL is usually the kernel's doing, but MindIE ends every failed start with it.
        weak="""
            libc          {^|it|it/s} Killed $ & !Daemon is killing & !Failed to init endpoint
            guess         line * Killed {python|python3|vllm}
            guess         {exit code|exited with code} 137
            guess         {exit code|exitcode|return code} -9
            guess         {signal: killed|Signals.SIGKILL|signal SIGKILL|status=9/KILL}
            tgi           signaled to shutdown with signal 9
        """,
        warning="""
            report        model request too large for system
        """,
    ),
    Signature(
        "shm-too-small",
        decisive="""
            nccl          Error while {creating|attaching to} shared memory segment
            nccl          failed to extend /dev/shm
            report        NCCL WARN Call to posix_fallocate failed
            report        unable to write to file </torch
            libc          No space left on device & {shared_memory.py|SemLock|shm_broadcast.py}
            torch         unable to {allocate|open} shared memory
        """,
        clear="""
            torch         raise your shared memory limit
            ray           object store size * exceeds /dev/shm size
            deepspeed     /dev/shm * too small
        """,
        generic="""
            guess         {failed to|cannot} {create|allocate} * shared memory
            guess         {/dev/shm * No space left|insufficient * /dev/shm}
        """,
        weak="""
            libc          Bus error
            guess         {SIGBUS|exit code -7|exitcode -7}
            tgi           signaled to shutdown with signal 7
        """,
    ),
)
