"""Chips and their drivers."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "device-unsupported",
        decisive="""
            no compute capabilities remaining after filtering
            {ptxas|nvcc} fatal * {sm_120|sm_121a|sm_110a|sm_120a|sm_103a} is not defined for option gpu-name
        """,
        clear="""
            no kernel image is available
            {cudaErrorNoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu}
            {HIP|CUDA|ROCm} error: invalid device function
            hipErrorInvalidDeviceFunction
            rocBLAS error * TensileLibrary
            only supports {Ampere|Turing|Hopper} GPUs
            too old to be supported by the triton GPU compiler
            Triton only supports devices of CUDA Capability
            requires {GPUs|a GPU|device|devices} with * {sm75|sm80|sm90|compute capability}
            FlashInfer requires {sm75|sm80}
            Unsupported {CUDA|GPU} architecture & !nvcc fatal
            {unsupported|not supported|not support} {soc|soc version|SocVersion|chip type}
            {soc version|SocVersion} * {is not supported|is unsupported|is invalid}
            has no device code compatible with CUDA arch
            ROCm error: device kernel image is invalid
            {Unsupported|not supported} {compute capability|CUDA capability|CUDA arch}
            {Unsupported|not supported} {gfx arch|GPU arch|SM version}
            {GPU|device} * does not support flash-attention
            Unable to find code object for all current devices
            Cannot read * TensileLibrary
            LLVM ERROR: Cannot select: intrinsic
            {compiled|built} {with|for|without} * {AVX|AVX2|AVX512} * {not support|not available}
            {compiled|built} {with|for|without} * {AVX|AVX2|AVX512} * aren't available
            CUDA error: named symbol not found
            socversion * does not match the current device
        """,
        likely="""
            GPU with {CUDA|ROCm} capability * is not supported
            No supported {CUDA |}GPUs
            requires Flash Attention enabled models
            requires {compute capability|CUDA capability|sm80|sm_80|sm90|sm_90}
            Feature * requires .target
            Expected is_sm80 * to be true
            Unsupported conversion from f16 to f16
            CUBLAS_STATUS_ARCH_MISMATCH
            out of resource: shared memory
            Illegal instruction {core dumped|$}
            line * Illegal instruction
            {signal: illegal instruction|SIGILL: illegal instruction|exit status 0xc000001d}
            # MindIE hides any failed operator behind this index; the first Ascend 910s are not supported.
            acl_model_out[0] & soc_version={100|101|102|103|104}
            {FlashAttention|Flash Attention|FA2|FA3} * only supported on * {devices|GPUs|compute capability}
            requires device with capability * too old
            {Current|This|Your} {GPU|device|platform|SoC|chip} * {is not supported|is unsupported|is too old}
            HSA_STATUS_ERROR_INVALID_ISA
            {signal SIGILL|Signals.SIGILL|signal 4 (SIGILL)|signaled to shutdown with signal 4}
            {Fatal Python error: Illegal instruction|Error 0xc000001d}
            {exit code|exited with code|exit status} 132
            {OutOfResources|exceeds limit} * shared memory
            operator * is not currently implemented for the MPS device
            {binary|kernel} * {not support|does not has any binary} * {soc|opType}
            {read binary_info_config.json failed|Cannot find binary for op}
            assert is_fa_version_supported
            {ERROR|what():} {unsupported arch|Unsupported device $}
            exec format error
        """,
        generic="""
            {requires|require|needs|only|at least|minimum} * {compute capability|CUDA capability|Ampere}
            {requires|require|needs|only|at least|minimum} * {Hopper|Blackwell}
            {requires|require|needs|only supports|only support} * {sm70|sm75|sm80|sm89|sm90|sm100|sm_80|sm_90}
            {compute capability|sm_120|sm120|sm_70} * {not supported|unsupported|not compatible}
            {sm70|sm75|sm_75} * {not supported|unsupported|not compatible}
            {unsupported|not supported} {GPU|device|device type|hardware|platform|CPU}
            {gfx803|gfx900|gfx906|gfx1010|gfx1030} * {not supported|unsupported}
            {gfx1031|gfx1103|gfx1150|gfx1151} * {not supported|unsupported}
        """,
        warning="""
            is not compatible with the current PyTorch installation
            no longer supports this GPU because it is too old
            Minimum and Maximum cuda capability supported by this version of PyTorch
            amdgpu is not supported
            CUDA GPU is too old
        """,
    ),
    Signature(
        "driver-too-old",
        clear="""
            unsatisfied condition: cuda
            driver on your system is too old
            driver version is insufficient
            {cudaErrorInsufficientDriver|cudaErrorUnsupportedPtxVersion|CUDA_ERROR_UNSUPPORTED_PTX_VERSION}
            PTX was compiled with an unsupported toolchain
            forward compatibility was attempted on non supported HW
            system has unsupported display driver / cuda driver combination
            Driver/library version mismatch
            API call is not supported in the installed CUDA driver
            requires NVIDIA Driver Release * or later
            compatibility mode is UNAVAILABLE
            # torch warns of the driver, then fails as if there were no device.
            {No CUDA GPUs|Failed to infer device type|CUDA is not available} & your system is too old
            {No CUDA GPUs|Failed to infer device type|CUDA is not available} & Error {803|804}
            {CUDA_ERROR_SYSTEM_DRIVER_MISMATCH|CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE}
            cudaErrorSystemDriverMismatch
            {NVMLError_LibRmVersionMismatch|RM has detected an NVML/RM version mismatch}
            {please|try to} {update|upgrade} your {GPU |NVIDIA |}driver
            kernel version * does not match DSO version
            NVRM: API mismatch
            {libcuda.so.1|libnvidia-ml.so.1}: undefined symbol
        """,
        likely="""
            device kernel image is invalid
            undefined symbol: {cuTensorMapEncodeTiled|cuCtxCreate_v3}
            {undefined symbol|Can't find} {nvmlDeviceGetNvLinkRemoteDeviceType|cuGetErrorString_v2}
            {undefined symbol|Can't find} cuModuleGetFunctionCount
            NVMLError_FunctionNotFound
            {CUDA error|cudaGetDeviceCount|Cuda failure} * {803|804}
        """,
        generic="""
            driver * {too old|outdated|out of date|or newer|or later|is insufficient}
            {requires|needs} * newer * driver
            driver version * {mismatch|does not match|not compatible|incompatible|not supported}
        """,
        warning="""
            driver on your system is too old
            forward compatibility was attempted on non supported HW
            system has unsupported display driver / cuda driver combination
            {CUDA|NVIDIA} driver {is |}too old
            failed to initialize CUDA: CUDA driver version is insufficient
        """,
    ),
    Signature(
        "device-not-visible",
        clear="""
            could not select device driver
            {unknown or invalid runtime name|unknown runtime specified}: {nvidia|ascend|habana}
            no runtime for nvidia is configured
            unresolvable CDI devices
            failed to discover GPU vendor from CDI
            error gathering device information while adding custom device
            nvidia-container-cli: {initialization|device|detection} error & !version mismatch
            Found no NVIDIA driver
            couldn't communicate with the NVIDIA driver
            invalid device ordinal
            {libcuda.so|libcuda.so.1|libnvidia-ml.so.1|libascend_hal.so}: cannot open shared object file
            GPU access blocked by the operating system
            {cudaErrorNoDevice|CUDA_ERROR_NO_DEVICE|hipErrorNoDevice}
            number of required {GPUs|NPUs} exceeds the total number of available
            World size * is larger than the number of available GPUs
            nvidia-container-cli * {initialization|mount|ldcache} error & !version mismatch
            {nvidia-container-runtime|nvidia-container-runtime-hook} * {not found|no such file or directory}
            error executing hook * nvidia-cdi-hook
            {failed to inject CDI devices|CDI device injection failed}
            {RuntimeClass nvidia not found|RuntimeHandler nvidia not supported}
            {libamdhip64.so|libdrvdsmi_host.so|libdcmi.so|libnvidia-ml.so} * cannot open shared object file
            {dev/nvidia0|dev/nvidiactl|dev/nvidia-uvm} * no such file or directory
            {dev/kfd|dev/dri|dev/davinci0} * no such file or directory
            {GPU is lost|GPU has fallen off the bus|NVMLError_DriverNotLoaded|NVMLError_LibraryNotFound}
            {aclrtGetDeviceCount|rtGetDeviceCount|get device count} * {failed|error code}
            {Set visible device failed|driver error: no valid device}
        """,
        likely="""
            No {CUDA|HIP} GPUs are available
            no {CUDA-capable|ROCm-capable} device is detected
            Failed to infer device type
            libcuda.so cannot found
            {Failed to initialize NVML|NVML Shared Library Not Found|Driver Not Loaded}
            Torch not compiled with CUDA enabled
            Attempting to deserialize object on * CUDA device
            {Error|RuntimeError|ValueError|AssertionError} * {CUDA|NPU|MPS|GPU} is not available
            {Error|RuntimeError|ValueError} * No {GPU|GPUs|NPU|CUDA devices} {found|available|detected}
            No accelerator * is available
            ProcessGroupNCCL is only supported with GPUs
            0 active drivers
            CUDA {driver initialization failed|unknown error}
            Insufficient {nvidia.com/gpu|amd.com/gpu|huawei.com/Ascend910}
            {aclInit|soc version|error code is} * 507008
            {Invalid device ID|drvGetDevNum failed|dcmi module initialize failed}
            sharded is true but only found
            Unable to open /dev/kfd
            {Cannot|Can't} {find|access|detect} {any |a |an |}{accelerator|GPU|NPU|CUDA device|NVIDIA driver}
            {No device of requested type available|No devices were found|No Metal device|No MPS device found}
            {CUDA|NPU|GPU} {device|devices} * {busy or unavailable|is unavailable}
            {cuInit|cudaGetDeviceCount|hipGetDeviceCount|nvmlInit|aclInit} * {failed|error}
            Unexpected error from cudaGetDeviceCount
            {nvidia-smi|rocm-smi|npu-smi} * {not found in PATH|drivers are installed}
            {Torch not compiled with|PyTorch is not linked with support for} {XPU|NPU|mps}
            {Device string must not be empty|libcuda.so cannot be found}
            {Allocate failed|no healthy devices} * nvidia.com/gpu
            {error code is|runtime result} {107001|207004|507033|507899}
            {invalid device|invalid value for main_gpu} & {--device|main_gpu}
            {local rank|device id|device index|device_id} * {out of bounds|out of range}
            device >= 0 * device < num_gpus
            {tensor parallel size|tensor_parallel_size|tp} * {larger|greater|more} than * available GPUs
            No available node types can fulfill resource request * GPU
            {can only see these GPUs|cannot use the GPUs with}
            No slot * specified on host
        """,
        generic="""
            {No|not find|not detect|not find any} {GPU|GPUs|NPU|NPUs} $
            {No|not find|not detect|not find any} {XPU|accelerator|CUDA device|CUDA devices} $
            No {GPU|GPUs|NPU|NPUs|XPU} * {found|available|detected|visible}
            No {accelerator|CUDA GPU|CUDA device|devices} * {found|available|detected|visible}
            {CUDA|GPU|NPU|XPU|MPS|ROCm} {is |device |}{not available|unavailable|not found|not detected}
            {not enough|insufficient} {GPUs|NPUs|devices}
            torch.cuda.is_available() {is|should be|returned}
            {greater|larger|more} than the number of {available |visible |}{GPUs|NPUs|devices}
            only * {GPU|GPUs|NPUs|devices} {are |is |}{available|visible}
            {GPU|GPUs|NPUs} * but only * {available|visible}
        """,
        weak="""
            ERROR * {Fail|Failed|Unable} to {get|query|detect} {GPU|NPU} {info|information|count|memory}
        """,
        warning="""
            No platform detected, vLLM is running on UnspecifiedPlatform
            The NVIDIA Driver was not detected
            Failed to import from vllm._C * libcuda.so.1
            # Ollama says this on any machine without a GPU, and then settles on the CPU.
            no compatible GPUs were discovered & {!inference compute|cuda driver library}
            CUDA initialization: {CUDA unknown error|CUDA driver initialization failed}
            ggml_cuda_init: failed to initialize {CUDA|ROCm}: no
        """,
    ),
)
