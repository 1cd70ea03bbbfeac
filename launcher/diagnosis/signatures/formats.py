"""Number formats, quantisation, and splitting a model over devices."""

from ..rules import Signature

NO_PLACE_FOR_TENSOR = "KeyError|no module or parameter named|Can not map tensor|does not contain tensor"
PARTS_OF_QUANTIZED_LAYERS = """
    qweight qzeros g_idx scales biases absmax quant_map quant_state SCB weight_format weight_packed
    weight_shape weight_scale weight_global_scale weight_zero_point input_scale input_global_scale
    activation_scale qscale_weight qscale_act pre_quant_scale weight_offset quantizer trellis q_weight
    proj_blocks k_scale v_scale
""".split()

SIGNATURES = (
    Signature(
        "format-unsupported",
        # The loaders go on to call these sound files damaged.
        decisive="""
            llama.cpp     invalid magic characters: {tjgg|fmgg|lmgg|algg|ggjt|ggml|PK}
            report        invalid magic number {67676a74|67676d66|67676d6c}
            report        config file at * gguf is not a valid JSON file
        """,
        clear="""
            llama.cpp     {GGUFv1 is no longer supported|bad GGUF version}
            llama.cpp     this GGUF file is version * but this software only supports
            llama.cpp     mismatch between the host and model endianness
            llama.cpp     {CLIP cannot be used as main model|expect general.type to be adapter}
            report        unknown (magic, version) combination
            ollama        {supplied file was not in GGUF format|unknown tensor format}
            ollama        {unsupported content type|unsupported model format}
            report        {contains sharded GGUF|Repository is not GGUF}
            vllm          {Load format * is not supported|Unknown load_format|Unknown config format}
        """,
        generic="""
            guess         {Incompatible safetensors file|this format is no longer supported}
        """,
    ),
    Signature(
        "dtype-unsupported",
        decisive="""
            report        Feature * bf16 * requires .target
        """,
        clear="""
            vllm          {bfloat16 is only supported|does not support float16. Reason}
            transformers  {bfloat16|bf16} is not supported
            torch         not support {bfloat16|bf16}
            triton        bf16 is only supported
            lmdeploy      not supports bf16
            flash-attn    FlashAttention only support fp16 and bf16
            report        not implemented for {BFloat16|Half|DT_BFLOAT16}
            report        to the MPS backend but it does not have support
        """,
        likely="""
            torch         unsupported {dtype|data type|ScalarType}
            flashinfer    failed to dispatch data type
            report        cutlassF: no kernel found to launch
            torch         bf16 path needs the cpu support
        """,
        generic="""
            guess         {bfloat16|bf16|float16|dtype} * not supported
            guess         {doesn't support|only supports} * {bfloat16|bf16|fp16}
            guess         {same dtype|expected scalar type} * {Half|BFloat16}
        """,
    ),
    Signature(
        "dtype-overflow",
        clear="""
            torch         probability tensor contains
            stoker        {logits|outputs} contain NaN
            vllm          NaNs detected in * logits
            report        cannot be converted to type at::Half without overflow
        """,
        likely="""
            python        Out of range float values are not JSON compliant
            torch         {invalid multinomial distribution|Expected parameter * found invalid values}
            transformers  Detected inf/nan
            llama.cpp     found {nan|inf} value at block
            # llama.cpp's sampler finds no token when every probability is NaN.
            llama.cpp     assert(found)
        """,
        generic="""
            guess         {contains|contain|produced|returned|is} NaN
            guess         NaN {detected|found|in}
        """,
        weak="""
            guess         {Assertion|GGML_ASSERT} * isnan
            guess         {llama-sampler.cpp|llama-sampling.cpp} * Assertion found failed
            guess         Failed to sample token & nan
        """,
    ),
    Signature(
        "quantization-unsupported",
        decisive="""
            report        type fp8e4nv not supported in this architecture
            triton        {fp8e4nv data type is not supported|Conversion from/to f8e4m3nv is only supported}
            vllm          is not supported for quantization method
            # A removed type has no block size, and the loader then calls the sound file unreadable.
            llama.cpp     {of type * REMOVED|not a multiple of block size (0)}
        """,
        clear="""
            vllm          {quantization method|quantization scheme|quant method} * not supported
            vllm          {unsupported|unknown|invalid} quantization
            vllm          quantization * is {not|currently not|only} supported
            vllm          Quantization method specified in the model config * does not match
            vllm          {Cannot find the config file for|Marlin does not support}
            vllm          Failed to find a kernel that can implement the * linear layer
            vllm          No compressed-tensors compatible scheme was found
            vllm          Unsupported {weight_bits|num_bits|group_size}
            lmdeploy      {unsupported quant|Unsupported weight quantization|no weight format accepts tensors}
            tgi           {not supported with * quantization|Quantize is set to * but received}
            tgi           Cannot load * weight, make sure the model is already quantized
            tgi           kernel can't be used
            transformers  {fp8|mxfp4|awq} * only supported on
            sglang        {fp8|mxfp4|nvfp4} * requires * {GPU|sm|Blackwell}
            vllm          {fp8|mxfp4|nvfp4} * is not supported
            transformers  {GPU is required * quantize|A GPU is needed * quantization}
            transformers  CUDA is required but not available for bitsandbytes
            report        torch._scaled_mm is only supported on
            bitsandbytes  cublasLt ran into an error
            llama.cpp     {has invalid ggml type|unknown tensor type}
            llama.cpp     quantized V cache * requires
            llama.cpp     {Quant method is not yet supported|Quant format * is not yet supported}
            llama.cpp     {gptq dequantization is not yet implemented|Can't handle multiple config groups}
            llama.cpp     {support for * has been removed|is not a valid GGMLQuantizationType}
            lmdeploy      {no GEMM family accepts format|no GEMM kernel family for|unknown model_format}
            ollama        missing fp8 scale companion
            ollama        unknown data type: {I8|I32|U8|U32|F8_E4M3}
            transformers  Unknown quantization type
        """,
        likely="""
            vllm          No compiled {cutlass_scaled_mm|nvfp4}
            vllm          {Invalid thread config|No * MoE backend supports}
        """
        # The engine built a plain layer where the checkpoint has a quantised one, or the other way round.
        + f"vllm {{{NO_PLACE_FOR_TENSOR}}} * {{{'|'.join(PARTS_OF_QUANTIZED_LAYERS)}}}",
        generic="""
            guess         {quantization|awq|gptq|fp8|mxfp4|w4a16} * {not supported|unsupported}
            guess         not support * {quantization|bitsandbytes|fp8}
            guess         {weight * qweight does not exist|not implemented for Float8_e4m3fn}
        """,
    ),
    Signature(
        "parallel-indivisible",
        # These also come inside a list of the reasons why no quantised kernel fits.
        decisive="""
            vllm          {input|output}_size_per_partition * is not divisible by
            vllm          per partition * divisible by
        """,
        clear="""
            vllm          divisible by * {tensor parallel|tp|world_size|ep_size|EP size}
            vllm          {tensor parallel size|world size} * must divide
            vllm          {must divide * tensor parallel size|tp_size * divisible by * heads}
            vllm          {size is not aligned with the quantized weight shape|too large tensor parallel size}
            vllm          is not divisible by weight quantization
            vllm          is not divisible by {tile_size|tile_n_size|tile_k_size}
            vllm          is not divisible by {thread_n|thread_k|min_thread_n|group_size}
            vllm          {per-rank intermediate size|tensor-parallel partition} * divisible by
            vllm          {Group size * evenly divide|experts * evenly * ranks}
            vllm          Invalid thread config & {Worker_TP0|Worker_TP1|VllmWorker|VllmWorkerProcess}
            tgi           {divisible by num_shards|is not compatible with sharding on}
            tgi           Tensor Parallelism is not implemented for * not divisible
            deepspeed     divisible by * {mp_size|number of shards|TP degree}
            transformers  divisible by * number of devices
            lmdeploy      experts * divisible by ep
        """,
        likely="""
            vllm          assert * {tp_size|tp} == 0
            vllm          {assert tp_size % * heads == 0|assert check_moe_marlin_supports}
            vllm          assert numerator % denominator == 0
            vllm          {size_k|BLOCK_SIZE_K} must divisible by
            vllm          assert * {per_partition|intermediate_size} % * == 0
            sglang        assert * attn_tp_size == 0
            tgi           assert * world_size == 0
            deepspeed     assert * mp_size == 0
            # vLLM's divide() gives only the two numbers.
            vllm          AssertionError * is not divisible by
            vllm          Tensor parallel size * greater than * experts
            report        tp should be 2 n
        """,
        generic="""
            guess         {not divisible by|heads * not divisible|heads * evenly|experts * evenly}
            guess         divisible * {GPUs|ranks|shards|group size}
        """,
        weak="""
            guess         {Assertion|check} * head_num * {tp|tensor_para}
        """,
    ),
)
