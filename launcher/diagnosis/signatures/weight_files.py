"""Checkpoints that are damaged, incomplete, or cannot be converted."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "weights-non-tensor",
        clear="""
            safetensors   is invalid, expected torch.Tensor but received
            safetensors   Expected a dict of [str, torch.Tensor]
            report        object has no attribute device & {_find_shared_tensors|_remove_duplicate_names}
            python        Can't get attribute * on & {pickle|serialization.py|text-generation-server}
            torch         {Unsupported global: GLOBAL|Trying to call reduce for unrecognized function}
            lmdeploy      state dict must contain only tensors
        """,
        likely="""
            guess         object has no attribute {data_ptr|untyped_storage} & !Tensor object has no attribute
            guess         object has no attribute & {convert_file|safetensors/torch.py}
        """,
        weak="""
            torch         Weights only load failed
        """,
    ),
    Signature(
        "weights-shared-tensors",
        clear="""
            safetensors   {Some tensors share memory|found no suitable name to keep for saving}
            transformers  contained shared tensors
        """,
    ),
    Signature(
        "weights-corrupt",
        clear="""
            safetensors   {Error while deserializing header|HeaderTooLarge|HeaderTooSmall}
            safetensors   {MetadataIncompleteBuffer|InvalidHeaderDeserialization|InvalidHeaderLength}
            safetensors   file not fully covered
            torch         {PytorchStreamReader failed|failed finding central directory}
            torch         {Invalid magic number; corrupt file|invalid header or archive is corrupted}
            python        {invalid load key|pickle data was truncated}
            report        {Unsupported operand 118|unexpected EOF, expected * more bytes}
            transformers  cloned a repository without having git-lfs installed
            transformers  config file at * is not a valid JSON file
            llama.cpp     {data is not within the file bounds|model is corrupted or incomplete}
            llama.cpp     {invalid magic characters|GGUF magic invalid|unexpectedly reached end of file}
            llama.cpp     {corrupted model: * tensors expected|found tensors with invalid data}
            llama.cpp     {duplicate tensor name|tensor * is duplicated|duplicate key * for KV pair}
            llama.cpp     tensor * has {offset * expected|invalid number of dimensions|invalid data}
            llama.cpp     {has invalid GGUF type|alignment * is not a power of 2}
            llama.cpp     encountered {bad_alloc error|length_error} while reading
            llama.cpp     {failed to read key-value pairs|string length * exceeds}
            safetensors   {invalid offset for tensor|invalid JSON in header}
            safetensors   invalid shape, data type, or offset for tensor
            ollama        {invalid file magic|digest mismatch|offset+size * exceeds file size}
            hub           Consistency check failed: file should be of size
            stoker        The checkpoint has * of the wrong shape
        """,
        likely="""
            llama.cpp     failed to read {magic|tensor data}
            llama.cpp     gguf_init * failed to read header
            ollama        failed to read tensor {name|dimensions|shape|kind|offset}
            torch         storage has wrong byte size
            mlx           Invalid json header
        """,
        generic="""
            guess         {model|checkpoint|shard} * {corrupted|truncated}
            guess         {EOFError: Ran out of input|checksum mismatch}
        """,
        weak="""
            transformers  Unable to load weights from pytorch checkpoint file
            # These also come when the engine misreads a sound checkpoint, a new or quantised one.
            torch         size mismatch for * copying a param with shape
            transformers  You set ignore_mismatched_sizes to False
            accelerate    Trying to set a tensor of shape
            vllm          {Attempted to load weight * into parameter|assert * loaded_weight.shape}
            vllm          Tried to load weights of size * to a parameter of size
            torch         start * length * exceeds dimension size & {weight_loader|load_weights}
            torch         must match the {size of tensor|existing size} & {weight_loader|load_weights}
            torch         shape * is invalid for input of size & {load_weights|load_state_dict|gguf_reader}
            guess         cannot reshape array of size & {gguf_reader|GGUFReader}
            report        Expected shape * but received shape * for parameter
            ollama        Error: {unexpected EOF|EOF} $ & {parsing GGUF|converting model}
            llama.cpp     {tensor * has wrong shape; expected|failed to read tensor info}
        """,
    ),
    Signature(
        "weights-missing",
        clear="""
            stoker        The checkpoint lacks * that the model needs
            transformers  does not appear to have a file named
            transformers  {Error no file named|Can't find a checkpoint index}
            vllm          Cannot find any model weights
            tgi           No {local|safetensors} weights found
            mindie        Weight file was not found for tensor
            lmdeploy      {failed to locate weight files|no checkpoint tensors found}
            llama.cpp     {failed to load GGUF split|model must be loaded with the first split}
            llama.cpp     {invalid split count|invalid split file|incomplete model: * skipped}
            llama.cpp     {Missing or incomplete model files|Mismatch between weight map and model parts}
            llama.cpp     MTP requires the NextN block
            vllm          Weight files referenced in index but missing
            report        Can't find model in directory
            lmdeploy      Failed to find valid checkpoint under
            ollama        split GGUF * {is missing shard|is missing first shard|shards, expected}
            mlx           No safetensors found in
        """,
        likely="""
            vllm          {Could not detect|No supported} config format
            hub           Entry Not Found for url
        """,
        generic="""
            guess         No such file or directory * {safetensors|pytorch_model|config.json}
            guess         {no|missing} {weights|checkpoint}
        """,
        weak="""
            # These also come when the engine expects other names than a sound checkpoint has.
            vllm          weights were not initialized from checkpoint
            tgi           weight * does not exist
            llama.cpp     {missing tensor|check_tensor_dims: tensor * not found|unable to find tensor}
            ollama        tensor * weight not found
            guess         Missing * parameters: $
            torch         Missing key(s) in state_dict
            safetensors   File does not contain tensor
        """,
    ),
)
