"""Number formats, quantisation, and splitting a model over devices."""

from ..rules import Signature

SIGNATURES = (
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
        """,
        likely="""
            vllm          No compiled {cutlass_scaled_mm|nvfp4}
            vllm          {Invalid thread config|No * MoE backend supports}
        """,
        generic="""
            guess         {quantization|awq|gptq|fp8|mxfp4|w4a16} * {not supported|unsupported}
            guess         not support * {quantization|bitsandbytes|fp8}
            guess         {KeyError|no module or parameter named} * {qweight|weight_scale}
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
