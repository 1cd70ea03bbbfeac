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
            ollama        {invalid file magic|digest mismatch}
            hub           Consistency check failed: file should be of size
            stoker        The checkpoint has * of the wrong shape
        """,
        likely="""
            llama.cpp     failed to read {magic|tensor data}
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
            llama.cpp     missing tensor
            torch         Missing key(s) in state_dict
            safetensors   File does not contain tensor
        """,
    ),
)
