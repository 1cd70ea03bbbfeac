"""Kernel builds, and the packages that an engine depends on."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "jit-lock-stale",
        clear="""
            file_baton.py * in {wait|FileBaton.wait}
            wait {(file_baton.py|(torch/utils/file_baton.py}
        """,
        likely="""
            baton.wait() $
            The file lock * could not be acquired & {torch_extensions|flashinfer|triton}
            Timeout * acquiring * lock & {torch_extensions|flashinfer|triton}
            file_baton.py & time.sleep(self.wait_seconds)
            filelock * in acquire & {flashinfer/jit|triton/matmul_ext.py} & KeyboardInterrupt
        """,
        last_line="""
            # torch says this just before it takes the lock, and speaks again as soon as it has it.
            Using * as PyTorch extensions root
            {Attempting to acquire lock|not acquired on} * {triton|torch_extensions|flashinfer}
        """,
        warning="Waited on lock file * for * seconds",
    ),
    Signature(
        "jit-build-failed",
        clear="""
            Failed to find C compiler
            {Ninja is required to load C++ extensions|No working C++ compiler found}
            CUDA_HOME {environment variable is not set|does not exist}
            {nvcc|ptxas} fatal
            Could not find nvcc
            {No such file or directory|FileNotFoundError} * {nvcc|ninja|gcc|hipcc} $
            {nvcc|ninja|gcc|hipcc}: {command not found|not found|No such file or directory}
            error * {h|hpp|cuh}: No such file or directory
            ld: cannot find
            unsupported {GNU|Microsoft Visual Studio} version
            CUDAMismatchException
            CUDA version * {mismatches|does not match} the version * {compile|compiled}
            {cc1plus|cc1} * {No such file or directory|cannot execute}
            cannot execute {cc1plus|cc1|as}
            {Cannot|Could not|Failed to|Unable to} find {a |the |}{CUDA installation|CUDA toolkit|ptxas}
            {Cannot|Could not|Failed to|Unable to} find {a |the |}{C compiler|nvcc}
            {CUDA_HOME|CUDA_PATH|ROCM_HOME} {is not set|not set|not found|is None}
            {No such file or directory|FileNotFoundError} * {g++|ptxas|cc|clang} $
            {cl.exe|cl|c++ compiler} {is |}not found
            Cannot open include file
            {InvalidCxxCompiler|MissingCUDAException|Microsoft Visual C++ * is required}
            You're trying to build PyTorch with a too old version of GCC
        """,
        likely="""
            Error {building extension|compiling objects for extension}
            {ninja: build stopped|Ninja build failed|CppCompileError}
            Command * {gcc|cc|nvcc|ninja|clang|hipcc|where cl} * returned non-zero exit status
            Unable to JIT load the * op
            command * {gcc|nvcc|hipcc} failed with exit
            {error|errors} detected in the compilation of
            {NVCC|NVRTC} compilation failed
            {torch_extensions|cached_ops} * so: {cannot open shared object file|cannot read file data}
            Compiler: cl is not found
            {collect2: error|nvcc error|nvrtc: error|NVRTC_ERROR_COMPILATION|ptxas failed|PTXASError}
            {JIT|kernel|CUDA|C++|Triton} {compilation|compile|build} {failed|error}
            {Failed|Unable} to {JIT |}{build|compile} * {kernel|kernels|extension|module|op}
            CalledProcessError * {gcc|g++|cc|nvcc|ninja|clang|hipcc|ptxas|ldconfig}
            {Unknown CUDA arch|Unsupported .version * current version is}
            {cuda_utils|__triton_launcher} * so: * {failed to map segment|cannot open shared object file}
            {compatible compiler is required|ninja: error|exists(nvcc_path)}
            {Cannot|Can not|Could not} find CUDA_HOME
        """,
        weak="""
            {Internal Triton PTX codegen error|PassManager::run failed}
            triton.compiler.errors.CompilationError
            {BackendCompilerFailed|InductorError} & {triton/runtime/build.py|cpp_builder.py}
        """,
    ),
    # Optional packages fail to import in many healthy logs, so little here is more than likely.
    Signature(
        "dependency-conflict",
        clear="""
            {PydanticUserError|PydanticImportError|PydanticSchemaGenerationError}
            numpy.dtype size changed
            operator torchvision::nms does not exist
            were compiled with different CUDA {major |}versions
            Descriptors cannot {not |}be created directly
            is already used by a Transformers {config|model}
            check if the opp_kernel package is installed
            {compiled using NumPy 1.x cannot be run in|compiled against * version of} NumPy
        """,
        likely="""
            {undefined symbol|Symbol not found|DLL load failed}
            {ModuleNotFoundError:|ImportError:} No module named
            ImportError: cannot import name
            {ImportError|OSError|error while loading shared libraries} * cannot open shared object file
            version {GLIBC|GLIBCXX|CXXABI} * not found
            AttributeError: {partially initialized |}module * has no attribute
            _OpNamespace * object has no attribute
            {DynamicCache|GenerationConfig} object has no attribute
            is required for a normal functioning of this module, but found
            {ImportError|ValueError|RuntimeError} * requires * {pip install|library|to be installed}
            ImportError * {is required|not installed|seems to be not installed|please install|please upgrade}
            requires the following packages that were not found
            {Flash Attention is not installed|You do not seem to have * installed}
            {PackageNotFoundError|DistributionNotFound|VersionConflict|ResolutionImpossible}
            {Numpy is not available|numpy.core.multiarray failed to import|_ARRAY_API not found}
            Detected {incompatible|mismatched} Protobuf
            require users to upgrade torch to at least
            version * does not match {flashinfer|torch} version
            {CUDA Setup failed despite|libbitsandbytes * not found|Configured CUDA binary not found}
            {not available in CPU-only version of bitsandbytes|requires the latest version of bitsandbytes}
            {requires|require|needs} {transformers|torch|PyTorch|accelerate} * but {found|you have|got}
            {requires|require|needs} {triton|vllm|numpy} * but {found|you have|got}
            {transformers|torch|PyTorch} version * {too old|too low|not supported|incompatible}
            {triton|flash_attn|CANN} version * {too old|too low|not supported|incompatible}
            {cuDNN|NCCL|cuBLAS} version {incompatibility|mismatch}
            {Could not load library|Unable to load any of} * {libcudnn|libcublas|libnvrtc}
            {Library not loaded|The specified module could not be found}
            The specified procedure could not be found
            {Could not import module * Are this object's requirements|Failed to import transformers}
            doesn't seem to be installed
            xFormers wasn't {built|build} with CUDA support
            operator * does not exist & torch/library.py
            {Cache|DynamicCache|HybridCache} object {has no attribute|is not subscriptable}
            {ForCausalLM|ForConditionalGeneration} object has no attribute generate
            {ForCausalLM|ForConditionalGeneration} object has no attribute _extract_past_from_model_output
            has no attribute {all_tied_weights_keys|_supports_sdpa}
            {No matching distribution found for|Could not find a version that satisfies}
            No solution found when resolving
            {Unable to compare versions for|is installed with version * less than the minimum required}
            {not a mach-o file|invalid ELF header|wrong ELF class|is not a valid Win32 application}
            {mach-o file, but is an incompatible architecture|exit status 0xc0000135|exit status 0xc0000139}
            {Could not load any common_ops library|not in libopapi.so}
            package installed is at version * but the generated code
            Either a revision or a version must be specified
        """,
        generic="""
            {ImportError|ModuleNotFoundError} * {requires|install|installed|import|version|needs}
            {requires|require|needs} {transformers|torch|PyTorch|accelerate|triton}
            {requires|require|needs} {vllm|numpy|Python|peft|flashinfer}
            {incompatible|mismatched} * {version|versions}
            version * {mismatch|is incompatible|is not compatible|is required}
            {please install|please upgrade|please reinstall|need to install|is not installed}
            {run|try|with|via|using|please|e.g.} pip install
        """,
        weak="""
            TypeError * got an unexpected keyword argument
            AttributeError * Config object has no attribute
            {TypeError|SyntaxError} * unsupported operand type(s) for * type and NoneType
            # A model's own code was written for another release of transformers.
            {AttributeError|TypeError} & transformers_modules * modeling & !tokenization_utils_base.py
            Failed to load the backend extension
            TypeError: type object is not subscriptable
        """,
        warning="""
            Failed to import from vllm * undefined symbol
        """,
    ),
)
