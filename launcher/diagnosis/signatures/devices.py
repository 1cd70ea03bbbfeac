"""Chips and their drivers."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "device-unsupported",
        decisive="""
            deepspeed     no compute capabilities remaining after filtering
            report        ptxas fatal * is not defined for option gpu-name
        """,
        clear="""
            cuda          {no kernel image is available|cudaErrorNoKernelImageForDevice}
            triton        CUDA_ERROR_NO_BINARY_FOR_GPU
            rocm          {hipErrorNoBinaryForGpu|hipErrorInvalidDeviceFunction|hipErrorInvalidImage}
            rocm          {invalid device function|invalid kernel file|Unable to find code object}
            rocm          device kernel image is invalid & {HIP error|ROCm error|Triton Error [HIP]}
            rocm          HSA_STATUS_ERROR_{INVALID_ISA|INVALID_CODE_OBJECT|ILLEGAL_INSTRUCTION}
            report        {No compatible code objects found|Unknown GPU architecture: gfx}
            report        One of GPU archs of * is invalid or not supported
            report        does not support backend * with capability
            report        {rocBLAS error|Cannot read} * TensileLibrary
            report        Attempting to use hipBLASLt on a unsupported architecture
            llama.cpp     {has no device code compatible with|does not support 16-bit storage}
            llama.cpp     Shared memory size too small for matrix multiplication
            vulkan        {ErrorExtensionNotPresent|ErrorFeatureNotPresent}
            sycl          {No kernel named|UR_RESULT_ERROR_INVALID_BINARY}
            report        fp64 is not supported on the device
            report        doesn't support querying the available free memory
            flash-attn    only supports Ampere GPUs
            torch         too old to be supported by the triton GPU compiler
            report        LLVM ERROR: Cannot select: intrinsic
            triton        computeCapability not supported
            vllm          Unsupported compute capability
            flashinfer    Unsupported CUDA {architecture|capability}
            # FlashInfer also says this of a card that is too new for the toolkit.
            flashinfer    requires GPUs with sm75 & {V100|P100|P40|GTX|sm70|capability 7.0}
            tgi           does not support flash-attention
            lmdeploy      {unsupported soc|not support SocVersion}
            mindie        not support soc
        """,
        likely="""
            tgi           GPU with {CUDA|ROCm} capability * is not supported
            tgi           requires Flash Attention enabled models
            vllm          requires {compute capability|sm}
            sglang        requires {gfx|Hopper|Blackwell}
            transformers  requires {a GPU with * compute capability|CUDA capability}
            vllm          Current device * is not supported
            vllm          {FA2|FA3} * only supported on * compute capability
            vllm          {assert is_fa_version_supported|compute capability not supported}
            vllm          No valid attention backend found
            cuda          Feature * requires .target
            cuda          Instruction * not supported on .target
            torch         CUBLAS_STATUS_ARCH_MISMATCH
            report        CUDA error: named symbol not found
            triton        out of resource: {shared memory|threads}
            triton        unsupported target & triton
            rocm          HSA_STATUS_ERROR_OUT_OF_REGISTERS
            torch         HIPBLAS_STATUS_{NOT_SUPPORTED|ARCH_MISMATCH}
            sycl          UR_RESULT_ERROR_{UNSUPPORTED_FEATURE|INVALID_KERNEL_NAME}
            llama.cpp     {failed to get device memory size|error: op not supported}
            report        error loading model: Unsupported device
            report        is not currently implemented for the MPS device
            report        {Illegal instruction (core dumped)|signal: illegal instruction}
            report        {SIGILL: illegal instruction|0xc000001d}
            libc          {Illegal instruction $|Exec format error}
            tgi           signaled to shutdown with signal 4
            # MindIE hides any failed operator behind this index; the first Ascend 910s are not supported.
            report        acl_model_out[0] & soc_version={100|101|102|103|104}
        """,
        generic="""
            guess         {requires|needs|only} * {compute capability|Ampere|Hopper|Blackwell|sm|gfx}
            guess         {sm|gfx|compute capability} * {not supported|unsupported}
            guess         {unsupported|not support|not supported} * {sm|gfx|compute capability}
            guess         unsupported {GPU|device|hardware|arch}
            guess         not supported on {ROCm|XPU}
        """,
        weak="""
            guess         line * Illegal instruction
            torch         could not create {a primitive|an engine}
        """,
        warning="""
            report        is not compatible with the current PyTorch installation
            report        no longer supports this GPU because it is too old
            torch         Found GPU * which is of compute capability (CC)
            report        Minimum and Maximum cuda capability supported by this version of PyTorch
            report        amdgpu is not supported
            triton        is not a recognized processor for this target
        """,
    ),
    Signature(
        "driver-too-old",
        clear="""
            report        unsatisfied condition: cuda
            torch         driver on your system is too old
            cuda          {driver version is insufficient|cudaErrorInsufficientDriver}
            cuda          {PTX was compiled with an unsupported toolchain|cudaErrorUnsupportedPtxVersion}
            triton        CUDA_ERROR_{UNSUPPORTED_PTX_VERSION|SYSTEM_DRIVER_MISMATCH}
            cuda          forward compatibility was attempted on non supported HW
            cuda          system has unsupported display driver / cuda driver combination
            cuda          API call is not supported in the installed CUDA driver
            nccl          Driver/library version mismatch
            pynvml        RM has detected an NVML/RM version mismatch
            llama.cpp     Vulkan 1.2 required
            # torch warns of the driver, then fails as if there were no device.
            vllm          {No CUDA GPUs|Failed to infer device type} & {system is too old|Error 803|Error 804}
        """,
        likely="""
            cuda          device kernel image is invalid
            pynvml        NVMLError_FunctionNotFound
            libc          undefined symbol & cuTensorMapEncodeTiled
        """,
        generic="""
            guess         driver * {too old|outdated|or newer|or later}
        """,
        warning="""
            torch         driver on your system is too old
            cuda          forward compatibility was attempted on non supported HW
            cuda          system has unsupported display driver / cuda driver combination
            cuda          driver version is insufficient
            ollama        NVIDIA driver too old
        """,
    ),
    Signature(
        "device-not-visible",
        clear="""
            report        {could not select device driver|unknown or invalid runtime name: nvidia}
            report        {unresolvable CDI devices|failed to discover GPU vendor from CDI}
            report        error gathering device information while adding
            report        nvidia-container-cli: {initialization|device|mount} error & !version mismatch
            report        WSL environment detected but no adapters
            report        GPU access blocked by the operating system
            report        couldn't communicate with the NVIDIA driver
            report        Could not initialize Tensile host: No devices found
            torch         Found no NVIDIA driver
            libc          cannot open shared object file & {libcuda.so|libnvidia-ml.so}
            report        libascend_hal.so: cannot open shared object file
            cuda          {invalid device ordinal|cudaErrorNoDevice}
            triton        CUDA_ERROR_NO_DEVICE
            rocm          hipErrorNoDevice
            vllm          World size * is larger than the number of available GPUs
            vllm          number of required * exceeds the total number of available
            python        invalid literal for int() with base 10: {MIG|GPU}
        """,
        likely="""
            torch         {No CUDA GPUs are available|No XPU are available|Device string must not be empty}
            report        {No HIP GPUs are available|No XPU devices are available}
            torch         Torch not compiled with {CUDA|XPU} enabled
            torch         {Attempting to deserialize object on|Unexpected error from cudaGetDeviceCount}
            torch         {CUDA driver initialization failed|CUDA unknown error|Cannot access accelerator}
            cuda          {no CUDA-capable device is detected|busy or unavailable}
            rocm          no ROCm-capable device is detected
            report        {Unable to open /dev/kfd|ROCk module is NOT loaded|AMDSMI_STATUS_DRIVER_NOT_LOADED}
            sycl          No device of requested type
            llama.cpp     {can not find preferred GPU platform|invalid value for main_gpu}
            llama.cpp     {Invalid Vulkan device index|ggml_vulkan: Invalid device index}
            llama.cpp     invalid device & error while handling argument
            vulkan        {ErrorIncompatibleDriver|VK_ERROR_INCOMPATIBLE_DRIVER}
            vulkan        ErrorInitializationFailed & {createInstance|createDevice|enumeratePhysicalDevices}
            vllm          {Failed to infer device type|local rank * out of bounds}
            triton        {libcuda.so cannot found|0 active drivers}
            pynvml        {NVML Shared Library Not Found|Driver Not Loaded}
            report        {Failed to initialize NVML|Insufficient nvidia.com/gpu}
            sglang        No accelerator * is available
            tgi           sharded is true but only found
            deepspeed     No slot * specified on host
            torch_npu     {get device count * failed|Invalid device ID}
            transformers  No GPU found
            ollama        {cuInit|hipGetDeviceCount} * failed
            vllm          device id * out of range
            mlx           No Metal device
        """,
        generic="""
            guess         No {GPU|GPUs|NPU|accelerator} * {found|detected}
            guess         {CUDA|GPU|NPU|XPU|MPS} is not available
            guess         GPUs * but only * {available|visible}
            guess         {AmdSmiLibraryException|error code is 507008}
        """,
        warning="""
            vllm          No platform detected, vLLM is running on UnspecifiedPlatform
            report        {The NVIDIA Driver was not detected|XPU device count is zero}
            guess         Failed to import from vllm._C * libcuda.so.1
            # Ollama says this on any machine without a GPU, and then settles on the CPU.
            report        no compatible GPUs were discovered & {!inference compute|cuda driver library}
            torch         {CUDA unknown error|CUDA driver initialization failed}
            torch         Unexpected error from cudaGetDeviceCount
            report        ggml_cuda_init: failed to initialize {CUDA|ROCm}
            llama.cpp     ggml_vulkan: No devices found
        """,
    ),
    Signature(
        "gpu-device-lost",
        clear="""
            vulkan        {ErrorDeviceLost|DeviceLostError|VK_ERROR_DEVICE_LOST}
            llama.cpp     ggml_vulkan: device {lost|fault} on
            mesa          {The CS has been cancelled|Not enough memory for command submission}
            sycl          UR_RESULT_ERROR_DEVICE_LOST
            rocm          {HW Exception by GPU|Memory access fault by GPU|Memory critical error by agent}
            nccl          {GPU is lost|GPU has fallen off the bus}
            cuda          {the launch timed out and was terminated|uncorrectable ECC error encountered}
        """,
        likely="""
            rocm          HSA_STATUS_ERROR_{EXCEPTION|MEMORY_FAULT|MEMORY_APERTURE_VIOLATION}
            report        {amdgpu * page fault|amdgpu: GPU reset begin}
            mesa          GPU hang
            llama.cpp     device lost
        """,
        weak="""
            cuda          unspecified launch failure
        """,
    ),
    Signature(
        "gpu-link-failed",
        likely="""
            cuda          peer access is not supported between these two devices
        """,
        weak="""
            nccl          unhandled {system|cuda} error
            report        {oneCCL * EXCEPTION|hipIpcGetMemHandle failed}
        """,
    ),
    Signature(
        "wsl-pinned-memory",
        clear="""
            vllm          {UVA is not available|requires UVA}
        """,
    ),
)
