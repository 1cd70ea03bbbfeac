"""Checkpoints that are damaged, incomplete, or cannot be converted."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "weights-non-tensor",
        clear="""
            object has no attribute {data_ptr|untyped_storage} & !Tensor object has no attribute
            object has no attribute {device|storage} & {_find_shared_tensors|_remove_duplicate_names}
            is invalid, expected torch.Tensor but received
            Can't get attribute * on <module
            Unsupported class & Weights only load failed
            Unsupported global: GLOBAL
            Expected a dict of [str, torch.Tensor]
            Unsupported {global|function} & {WeightsUnpickler|UnpicklingError}
            Trying to call reduce for unrecognized {global|function} & {WeightsUnpickler|UnpicklingError}
            state dict must contain only tensors
        """,
        likely="""
            object has no attribute device & convert_file
            list object has no attribute absmax
            object has no attribute {shape|dtype|contiguous} & {convert_file|safetensors/torch.py}
            object has no attribute {is_sparse|numel} & {convert_file|safetensors/torch.py}
            ModuleNotFoundError & find_class & torch/serialization.py
        """,
        weak="Weights only load failed",
    ),
    Signature(
        "weights-shared-tensors",
        clear="""
            Some tensors share memory
            found no suitable name to keep for saving
            None is covering the entire storage
            contained shared tensors
            {shared tensors|tensors share memory} * {safetensors|not allowed|not supported|mismatching}
            tensors share storage * {safetensors|not allowed|not supported|mismatching}
            torch_shared_tensors
        """,
    ),
    Signature(
        "weights-corrupt",
        clear="""
            {Error while deserializing header|HeaderTooLarge|HeaderTooSmall|MetadataIncompleteBuffer}
            {InvalidHeaderDeserialization|InvalidHeaderLength}
            PytorchStreamReader failed {reading|locating}
            {invalid load key|pickle data was truncated|Unsupported operand 118}
            unexpected EOF, expected * more bytes
            cloned a repository without having git-lfs installed
            {data is not within the file bounds|model is corrupted or incomplete}
            invalid {magic characters|magic number|file magic|GGUF magic|model file * bad magic}
            {GGUF magic invalid|unknown (magic, version) combination|unexpectedly reached end of file}
            gguf_init_from_file * failed to read
            {digest mismatch|Consistency check failed: file should be of size}
            The checkpoint has * of the wrong shape
            config file at * is not a valid JSON file
            {InvalidHeader|InvalidHeaderStart|TensorInvalidInfo|SafetensorError * InvalidOffset}
            {file not fully covered|failed finding central directory|invalid header or archive is corrupted}
            {model|checkpoint|safetensors} {file|files} * {is|are} {still |}{corrupted|corrupt|truncated}
            {weights|weight} {file|files} * {is|are} {still |}{corrupted|corrupt|truncated}
            {checksum|sha256|hash} {mismatch|does not match|verification failed}
            {file integrity check failed|FileIntegrityError|is a Git LFS pointer}
            gguf_init_from_file * {invalid|bad} magic
        """,
        likely="""
            size mismatch for * copying a param with shape
            tensor * has wrong shape; expected
            Trying to set a tensor of shape
            {EOFError: Ran out of input|BadZipFile}
            {failed to read|error reading} {magic|tensor data|tensor info|key-value pairs|GGUF header}
            {error loading model|read error} * {unexpected end of file|unexpected EOF}
            {Invalid magic number; corrupt file|storage has wrong size}
            {storage has wrong byte size|Invalid json header}
            You set ignore_mismatched_sizes to False
            JSONDecodeError & get_checkpoint_shard_files
            UnpicklingError: {could not find MARK|unpickling stack underflow|A load persistent id instruction}
            Error: unsupported content type: text/plain
            unknown tensor '' in model file
            tensor * {has invalid data|has wrong size in model file}
        """,
        generic="""
            {model|checkpoint|safetensors} * {is|are|be} {corrupted|corrupt|truncated|damaged}
            {weights|gguf|shard} * {is|are|be} {corrupted|corrupt|truncated|damaged}
        """,
        weak="""
            Unable to load weights from pytorch checkpoint file
            # The shapes also differ when an engine misreads a quantised checkpoint.
            Attempted to load weight * into parameter
            assert * loaded_weight.shape & AssertionError
            error converting from safetensors * EOF
            # The first letter of a Git LFS pointer.
            invalid character 'v' looking for beginning of value
        """,
    ),
    Signature(
        "weights-missing",
        clear="""
            The checkpoint lacks * that the model needs
            weights were not initialized from checkpoint
            does not appear to have {a file|files} named {config.json|pytorch_model|model}
            no file named {pytorch_model.bin|model.safetensors}
            Cannot find any model weights
            No {local |safetensors |bin |}weights found {in|for|with}
            Weight file was not found for tensor
            {No such file or directory|FileNotFoundError} * {safetensors|pytorch_model}
            failed to load GGUF split
            {No|not find any|not find} {model |}{safetensors|weight} {files|file} {found|in|at|under}
            {No|not find any|not find} {model |}{checkpoint|bin} {files|file} {found|in|at|under}
            {failed to locate weight files|no checkpoint tensors found|Can't find a checkpoint index}
            No safetensors found in
            {safetensors|pytorch_model.bin} * {No such file or directory|does not exist}
            {Missing|not find} {shard|shards|shard file|weight files}
        """,
        likely="""
            {RuntimeError|AssertionError|ValueError}: weight * does not exist
            {^ MISSING WEIGHT|Could not find * checkpoint at}
            {missing tensor|Missing key(s) in state_dict}
            error loading model * tensor * not found
            No such file or directory * config.json
            {Could not detect|No supported} config format
            {Entry Not Found for url|does not appear to have a file named}
            config.json {not found|does not exist|is missing}
            {weights|tensors|parameters} {are |were |}missing {from|in}
            {not find|Can't find|Cannot find} {config.json|adapter_config.json}
            File does not contain tensor
            Cannot copy out of meta tensor & were not initialized from the model checkpoint
            Failed to find valid loader for
            model must be loaded with the first split
            ValueError: Missing * parameters: {model|lm_head|language_model}
        """,
        generic="""
            {missing|no} {model |}{weights|checkpoint|checkpoints|safetensors} * {found|in|from}
            {checkpoint|weights|weight file} {was |were |is |}not found
            weights are not initialized from
            Found 0 {safetensors|weight|checkpoint} files
        """,
    ),
)
