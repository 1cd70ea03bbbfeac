"""Running out of room: on the accelerator, in the cache, on the host and in shared memory."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "out-of-memory",
        clear="""
            {CUDA|HIP|NPU|XPU|MPS backend|ROCm|GPU|MUSA} {error: |runtime error: |failure |}out of memory
            {torch|torch.cuda}.OutOfMemoryError
            {cudaMalloc|hipMalloc} failed
            {cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|ErrorOutOfDeviceMemory}
            {CUBLAS|CUDNN}_STATUS_ALLOC_FAILED
            Cuda failure 2 out of memory
            {VK_ERROR_OUT_OF_DEVICE_MEMORY|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY|Device out of memory}
            NPU is not enough to load weights
            {warm_up|warmup} out of memory
            kIOGPUCommandBufferCallbackErrorOutOfMemory
            Free memory on device * is less than desired
            No available memory for the cache blocks
            Not enough memory * mem-fraction-static
            Warmup failed * out of memory
            {unable|failed} to allocate {CUDA0|CUDA1|ROCm0|Vulkan0|Metal} buffer
            Some modules are dispatched on the CPU or the disk
            No enough gpu memory
            Insufficient {space|memory} to allocate KV
            {ACL_ERROR_RT_MEMORY_ALLOCATION|error code is 207001}
            {aclrtMalloc|rtMalloc|halMemAlloc} * failed
            Loaded weights leave no GPU memory
            {ran|runs|run} out of {GPU|device|CUDA|NPU|video} memory
            {unable|failed} to allocate {CUDA2|CUDA3|ROCm1|Vulkan1|SYCL0|CANN0|MTL0} buffer
            {RESOURCE_EXHAUSTED|CUSOLVER_STATUS_ALLOC_FAILED}
            {HIPBLAS_STATUS_ALLOC_FAILED|HSA_STATUS_ERROR_OUT_OF_RESOURCES}
            {EL0004|Memory_Allocation_Failure}
            reported out-of-memory during startup
            {larger|more} than * available {GPU|device|NPU} memory & !max_model_len
        """,
        likely="""
            {error|failed|RuntimeError|OutOfMemoryError} * out of memory
            Not enough memory to handle
            Failed to CUDA calloc
            RuntimeError: Failed to allocate memory
            {Num_npu_blocks must be non-negative|No enough free memory blocks}
            METAL * {Insufficient Memory|Attempting to allocate}
            Device memory allocation of size * failed
            Invalid buffer size * {GB|GiB}
            trying to offload the whole model to the disk
            {npuMemSize|NPU memory|GPU memory|VRAM} * {not enough|insufficient}
            {insufficient|not enough} {GPU memory|device memory|VRAM}
            failed to allocate compute {buffers|pp buffers}
            {Not enough|insufficient|no enough} {free |available |}{GPU|device|NPU|video|CUDA|HBM} memory
            {Not enough|insufficient} {memory|space} * {KV cache|cache blocks|GPU|mamba cache}
            {Try|Please} {increasing|increase|decreasing} * {gpu_memory_utilization|mem-fraction-static}
            {Try|Please} {lowering|reduce} * {gpu_memory_utilization|mem-fraction-static}
            {Insufficient VRAM|VRAM is not enough|GPU RAM to fit the quantized model}
            {unable to load full model on GPU|memory layout cannot be allocated}
            {failed|unable} to allocate * {on device|device memory|GPU memory|graph|compute buffer}
            model failed to load, this may be due to resource limitations & cudaMalloc
            The memory capacity is unbalanced
            {model|It} {is too large|does not fit|doesn't fit} * {GPU|VRAM|device}
            NVML_SUCCESS == r INTERNAL ASSERT FAILED * CUDACachingAllocator
            {available KV cache memory|num_gpu_blocks|max_total_num_tokens} * {must be positive|is negative}
            {Prefill|Decode} out of memory
            metal::malloc
            {unable|failed} to allocate {backend buffer|buffer of size}
            error loading model * {unable|failed} to allocate
            {Lack of device memory|PT_DEVMEM Allocation failed}
            {PI|UR_RESULT}_ERROR_OUT_OF_RESOURCES
            SchedulingError: KV cache limit exceeded
        """,
        generic="""
            {OOM|OutOfMemoryError|not enough memory|insufficient memory|no available memory}
            {failed to|unable to|cannot|could not} allocate * {MiB|GiB|MB|GB|buffer|KV cache|blocks}
            {not have|don't have|doesn't have|isn't} enough {available |free |GPU |}{memory|VRAM}
        """,
        weak="""
            # cuBLAS takes its workspace outside torch's pool, so it is the first to find the card full.
            CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate
        """,
    ),
    Signature(
        "context-too-long",
        decisive="""
            failed to allocate buffer for {kv|rs} cache
            llama_kv_cache_init() failed
        """,
        clear="""
            larger than the maximum number of tokens that can be stored in KV cache
            To serve at least one request
            max_model_len * is greater than the derived max_model_len
            context_length * is greater than the derived context_length
            max_num_batched_tokens * is smaller than max_model_len
            max_total_tokens must be * max_batch_total_tokens
            ArgumentValidation * {max_input_tokens|max_input_length|max_total_tokens} * must be
            Not enough memory to handle max_total_tokens
            {max_model_len|max model len} * {is greater|is larger} than * {derived|maximum}
            {context length|max_seq_len} * {is greater|is larger} than * {derived|maximum}
            KV cache is needed, which is larger than the available KV cache memory
            the estimated maximum model length is
            max_batch_prefill_tokens must be * max_input
            maxPrefillTokens should not be less than maxInputTokenLen
        """,
        # A server outlives one request that is too long, so any other error matters more.
        likely="""
            maximum context length is
            is longer than the {maximum model length|model's context length}
            {exceeds|exceed} the {available context size|model's maximum context length|context length}
            Requested tokens * exceed context window
            {prompt|input} is too long
            inputs tokens + max_new_tokens must be
            inputs must have less than * tokens
            exceeds the maximum {allowed length|number of tokens|sequence length}
            input length * exceeds * {maximum|maxInputTokenLen|maxSeqLen}
            prompt too long
            {prompt|input} * tokens * is too long
            {exceeds|exceed} {the |}{maximum |max |model |model's |}context {length|size|window|limit}
            {exceeded|exceeding} {the |}{maximum |max |model |model's |}context {length|size|window|limit}
            {context length|context size|context window|context} {exceeded|has been exceeded|is full|overflow}
            {context_length_exceeded|exceed_context_size_error|ContextWindowExceededError|INPUT_LENGTH_ERROR}
            {longer|larger|greater} than {the |}{maximum |max |}{context length|context size}
            {longer|larger|greater} than {the |}{maximum |max |}{model length|session_len}
            {max_tokens|max_completion_tokens} is too large
            {does not fit|cannot fit in|doesn't fit} the context
            {run out of tokens|exceeds session_len|total sequence length * exceeds session_len}
            max_tokens must be at least 1, got
            the model's context length is only
            {input ids|input|prompt} length {cannot|must not|should not} be {greater|larger|longer} than
            input * is too large to process
            Input length of input_ids is * but max_length is set to
            KV cache is full * context size
        """,
        generic="""
            {prompt|input|sequence|request} * {longer than|exceeds} * {tokens|length|max_model_len}
            {prompt|input|sequence|request} * {exceed|too long} * {tokens|length|max_model_len}
            {max_model_len|max_seq_len|max_position_embeddings} * {exceeded|too large|too long}
            {n_ctx|session_len} * {exceeded|too large|too long}
            {exceeds|exceed|larger than|greater than} * {max_model_len|max_seq_len}
            {exceeds|exceed|larger than|greater than} * {max_position_embeddings|n_ctx}
            {max_model_len|max_seq_len|session_len} * exceeds * {maximum|limit}
        """,
        weak="""
            {index out of range in self|device-side assert} & Token indices sequence length is longer
        """,
        warning="""
            Input prompt * is too long and exceeds
            exceed session max length
        """,
    ),
    Signature(
        "host-out-of-memory",
        decisive="""
            Out of memory: {Killed|Kill} process
            Memory cgroup out of memory
            Killed signal terminated program
        """,
        clear="""
            {Reason|status|terminated|State}: OOMKilled
            OOMKilled: true
            {invoked oom-killer|oom-kill:constraint|killed by the OOM killer|result oom-kill}
            Detected * {oom-kill|oom_kill} {event|events}
            requires more system memory
            DefaultCPUAllocator: {can't allocate|not enough} memory
            {node running|node was running|node is running} low on memory
            The node was low on resource: memory
            The paging file is too small
            unable to mmap * Cannot allocate memory
            {unable to allocate CPU buffer|ggml_aligned_malloc: insufficient memory}
            ggml_backend_cpu_buffer_type_alloc_buffer: failed
            runtime: out of memory
            Too large swap space
            {not enough|insufficient|out of} {free |available |}{host|system|CPU} {memory|RAM}
            {ErrorOutOfHostMemory|VK_ERROR_OUT_OF_HOST_MEMORY|cudaHostAlloc failed|Memory cgroup stats}
            {killed|terminated} {due to|by|because of} * {OOM killer|memory pressure|memory limit}
            {Container|process|task|job} * {was OOM killed|exceeded its memory limit}
            {Container|process|task|job} * Exceeded job memory limit
            {unable|failed} to allocate {CPU|CPU_REPACK|CUDA_Host|host} buffer
            memory allocation of * bytes failed
        """,
        likely="""
            {std::bad_alloc|MemoryError $|MemoryError: Unable to allocate|ArrayMemoryError}
            {Errno 12|os error 12|mmap failed: Cannot allocate memory}
            OOMKilled & !OOMKilled: false
            {OSError|RuntimeError|fork|mmap|malloc} * Cannot allocate memory
            {WinError 1455|os error 1455|bad allocation}
            nodes are available * Insufficient memory
            GGML_ASSERT * mem_buffer != NULL
            {earlyoom|systemd-oomd} * {sending SIGTERM|sending SIGKILL|killed}
            Available memory on node * is less than
        """,
        # SIGKILL is usually the kernel's doing, but MindIE ends every failed start with it.
        weak="""
            {^|it|it/s} Killed $ & !Daemon is killing & !Failed to init endpoint
            {line|bash|zsh} * Killed {python|python3|vllm|lmdeploy}
            {exit code|exitcode|exited with code|exit status} 137
            {return code|exitcode|exit code:} -9
            {signaled to shutdown with signal 9|signal: killed|died with Signals.SIGKILL}
            terminated with signal SIGKILL
            {Killed|zsh: killed} {python|python3|vllm|lmdeploy|llama-server|9}
            Loading checkpoint shards * Killed $
            {Signal 9 (SIGKILL)|killed by signal 9|killed by signal: Killed}
            {exited with code -9|exit status -9}
            code=killed, status=9/KILL
        """,
        warning="model request too large for system",
    ),
    Signature(
        "shm-too-small",
        decisive="""
            Error while {creating|attaching to} shared memory segment
            failed to extend /dev/shm
            {/dev/shm|shared memory|shm} * No space left on device
            No space left on device * {/dev/shm|shm}
            unable to write to file </torch
            NCCL WARN Call to posix_fallocate failed
            {ncclShmOpen|ncclShmAllocateShareableBuffer} * failed
            {SharedMemory|shm_open|SemLock|shared_memory.py} & No space left on device
            unable to {allocate|open|mmap} shared memory
        """,
        clear="""
            {insufficient|not enough|out of} shared memory & !out of resource: shared memory
            {insufficient|not enough} {space|free space} * /dev/shm
            object store size * exceeds /dev/shm size
            /dev/shm * {is too small|is full}
            {/dev/shm|shm size|shared memory size} * {too small|insufficient|not enough|only has}
            {raise|increase} {your|the} {shared memory limit|shm size}
        """,
        likely="""
            {Bus error core dumped|Fatal Python error: Bus error|Caught signal 7|signal SIGBUS}
            {killed by signal: Bus error|Signal 7 (SIGBUS)|signaled to shutdown with signal 7}
            {^ Bus error $|Signals.SIGBUS|signal: bus error}
            {SIGBUS: bus error|exit code 135|exited with code 135}
            line * Bus error
            {exit code|exitcode|return code} -7 & {died|failed|exits with}
            {shared memory|shm} {size |}check failed
        """,
        generic="""
            {failed to|unable to} {create|allocate|initialize} * {shared memory|SharedMemoryManager}
            {cannot|could not} {create|allocate|initialize} * {shared memory|SharedMemoryManager}
        """,
        warning="""
            request exceeds memory available in /dev/shm
        """,
    ),
)
