"""Kernel builds, and the packages that an engine depends on."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "jit-lock-stale",
        clear="""
            # The stack of a process that waits, as Python and py-spy print it.
            report        file_baton.py * in {wait|FileBaton.wait}
            guess         wait {(file_baton.py|(torch/utils/file_baton.py}
        """,
        likely="""
            report        baton.wait() $
            filelock      The file lock * could not be acquired & {torch_extensions|flashinfer|triton}
        """,
        last_line="""
            # torch says this just before it takes the lock, and speaks again as soon as it has it.
            torch         Using * as PyTorch extensions root
        """,
        warning="""
            torch         Waited on lock file * for * seconds
        """,
    ),
    Signature(
        "kernel-download-failed",
        clear="""
            flashinfer    Invalid checksums.txt, no * found
        """,
    ),
    Signature(
        "jit-build-failed",
        clear="""
            triton        Failed to find C compiler
            torch         {Ninja is required to load C++ extensions|No working C++ compiler found}
            torch         {CUDA_HOME environment variable is not set|ROCM_HOME is not set|InvalidCxxCompiler}
            torch         detected CUDA version * mismatches the version
            deepspeed     {CUDA_HOME does not exist|CUDAMismatchException|MissingCUDAException}
            flashinfer    {Could not find nvcc|No supported CUDA architectures found}
            flashinfer    requires CUDA {>= 12.9|12.8 or|12.9 or|13 or}
            report        {nvcc fatal|ptxas fatal|ld: cannot find}
            torch         nvcc not found
            guess         No such file or directory: {nvcc|ninja} $
            # Without the first words, it is also what gdb says of libc's sources in a backtrace.
            gcc           fatal error: * {h|cuh}: No such file or directory
            triton        unsupported {GNU|Microsoft Visual Studio} version
            cuda          {Unsupported .version * current version is|.version * does not support .target}
            cuda          {a PTX JIT compilation failed|PTX JIT compiler library not found}
        """,
        likely="""
            # FlashInfer drops a card that the toolkit is too old for, and then finds none that is new enough.
            flashinfer    requires GPUs with sm75
            torch         Error {building extension|compiling objects for extension}
            torch         {CppCompileError|Unknown CUDA arch|NVRTC_ERROR_COMPILATION|nvrtc: error}
            torch         {Triton compilation failed|kernel compilation failed|Failed to compile * kernel}
            flashinfer    {Ninja build failed|NVCC compilation failed|NVRTC compilation failed}
            deepspeed     Unable to JIT load the * op
            report        {ninja: build stopped|collect2: error|detected in the compilation of}
            python        Command * returned non-zero exit status & {cuda_utils|hip_utils|ninja|ptxas}
            triton        {PTXASError|ptxas failed|PassManager::run failed}
            triton        {Pipeline failed while executing|failed to legalize operation}
            triton        Failures have been detected while processing an MLIR pass pipeline
            triton        {LLVM Translation failed for operation|failed to translate module to LLVM IR}
            sycl          {The program was built for|Build program log for}
            sycl          UR_RESULT_ERROR_PROGRAM_BUILD_FAILURE
            report        PI_ERROR_BUILD_PROGRAM_FAILURE
            sycl          ZE_RESULT_ERROR_MODULE_BUILD_FAILURE
            llama.cpp     compute pipeline creation failed
            report        createComputePipeline: ErrorUnknown
        """,
        generic="""
            guess         Failed to {build|compile} * {kernel|kernels|extension}
            guess         CalledProcessError * {gcc|g++|cc|nvcc|clang|hipcc|icpx}
        """,
        weak="""
            triton        {Internal Triton PTX codegen error|triton.compiler.errors.CompilationError}
            triton        {LLVM ERROR|Unsupported conversion from|mlir_reproducer} & triton
            # An assertion inside Triton's compiler aborts the process, with no Python traceback.
            guess         {mlir|llvm|triton} * Assertion
            guess         Assertion * failed & {mlir|include/llvm}
            guess         torch_extensions * so: cannot open shared object file
        """,
        warning="""
            flashinfer    SM 12.x requires CUDA >= 12.9
        """,
    ),
    # Optional packages fail to import in many healthy logs, so little here is more than likely.
    Signature(
        "dependency-conflict",
        clear="""
            pydantic      {PydanticUserError|PydanticImportError|PydanticSchemaGenerationError}
            numpy         {numpy.dtype size changed|compiled using NumPy 1.x cannot be run in}
            report        {operator torchvision::nms does not exist|were compiled with different CUDA}
            protobuf      Descriptors cannot be created directly
            transformers  is already used by a Transformers {config|model}
            report        check if the opp_kernel package is installed
        """,
        likely="""
            libc          {undefined symbol|invalid ELF header|wrong ELF class}
            libc          cannot open shared object file & {ImportError|OSError}
            libc          cannot open shared object file & while loading shared libraries
            libc          version * not found & {GLIBC|GLIBCXX}
            report        {DLL load failed|Library not loaded|exit status 0xc0000139}
            python        {No module named|cannot import name}
            python        module * has no attribute & AttributeError
            torch         {_OpNamespace * object has no attribute|Numpy is not available}
            torch         cuDNN version incompatibility
            transformers  is required for a normal functioning of this module, but found
            transformers  requires the {following packages that were not found|latest version of}
            transformers  {require users to upgrade torch to at least|seems to be not installed}
            transformers  Could not import module * Are this object's requirements
            transformers  Unable to compare versions
            report        DynamicCache object has no attribute
            tgi           {Flash Attention is not installed|You do not seem to have * installed}
            python        PackageNotFoundError
            pip           {ResolutionImpossible|No matching distribution found for}
            report        {No solution found when resolving|CUDA Setup failed despite}
            numpy         numpy.core.multiarray failed to import
            protobuf      Detected {incompatible|mismatched} Protobuf
            flashinfer    version * does not match flashinfer version
            bitsandbytes  not available in CPU-only version of bitsandbytes
        """,
        generic="""
            guess         ImportError * {requires|required|install|installed|version}
            guess         requires {transformers|torch|accelerate|triton|flashinfer}
            guess         {please install|please upgrade|is not installed|try pip install|with pip install}
            guess         version * {mismatch|too old|not supported|incompatible}
        """,
        weak="""
            python        got an unexpected keyword argument
            report        Could not run * with arguments
            guess         {0xc0000135|The specified module could not be found}
            # A model's own code was written for another release of transformers.
            guess         {AttributeError|TypeError} & transformers_modules * modeling
            torch         Failed to load the backend extension
        """,
        warning="""
            report        Failed to import from vllm * undefined symbol
        """,
    ),
)
