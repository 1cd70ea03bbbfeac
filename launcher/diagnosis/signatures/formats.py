"""Number formats, quantisation, and splitting a model over devices."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "dtype-unsupported",
        decisive="""
            Feature * {bf16|bf16x2} * requires .target
        """,
        clear="""
            {bfloat16|bf16} is {only|not} supported
            {bfloat16|bf16} {not supported|is unsupported|requires}
            {not|doesn't} support {bfloat16|bf16|torch.bfloat16|float16|fp16|DT_BFLOAT16}
            {unsupported|not supported} {ScalarType|dtype|data type|datatype} * {BFloat16|bf16|DT_BFLOAT16}
            Trying to convert * to the MPS backend but it does not have support for that dtype
            MPS framework doesn't support float64
            DT_BFLOAT16 * {support list|not support|not supported}
            {FlashAttention|Flash Attention} only {support|supports} fp16 and bf16
            bf16 * only supported on A100
            torch_dtype is only supported for type
            {not|doesn't} supports {bf16|bfloat16}
            {bfloat16|bf16|float16|fp16|half} * only supported on
            does not support float16. Reason
            {FlashAttention|Flash Attention} * only {support|supports} fp16
            not implemented for {BFloat16|Half|DT_BFLOAT16}
            Cannot find bin of op * bf16
        """,
        likely="""
            error * identifier * {__nv_bfloat16|__nv_bfloat162} * undefined
            {unsupported|not supported} {dtype|data type|ScalarType}
            dtype * is not supported in ROCm
            Input type * BFloat16 * should be the same
            must have the same dtype * BFloat16
            expected scalar type * BFloat16
            weight type must be FP16 or BF16
            {have|be} the same {dtype|type} * {Half|BFloat16|float16}
            expected scalar type * Half
            Input type * Half * should be the same
            failed to dispatch data type
            No operator found for & bf16 is only supported
            un-supported {dtype|data type}
            cutlassF: no kernel found to launch
            CUBLAS_STATUS_NOT_SUPPORTED * CUDA_R_16BF
            bf16 path needs the cpu support
        """,
        generic="""
            {bfloat16|bf16|float16|fp16|half precision|dtype} * {not supported|unsupported|not implemented}
            {not support|doesn't support|unsupported} * {bfloat16|bf16|float16|fp16}
            {only supports|only support} * {bfloat16|bf16|float16|fp16}
            {Current CUDA Device|device|GPU} * {bfloat16|bf16} * {support|supported}
            {use|switch to|change to} * {float16|fp16|bfloat16|float32} instead
        """,
    ),
    Signature(
        "dtype-overflow",
        clear="""
            probability tensor contains either inf, nan
            logits {contain|contains|are|have} {NaN|NaNs|inf}
            {NaN|NaNs} {detected|found|values} in * {logits|hidden states}
            {NaN|NaNs} in {the |}logits
            value cannot be converted to type {at::Half|c10::Half} without overflow
            probability tensor contains
            Detected errors during sampling! NaN
            cannot be converted to type {Half|c10::BFloat16|at::BFloat16} without overflow
        """,
        likely="""
            Out of range float values are not JSON compliant
            {Assertion|GGML_ASSERT} * {isnan|isinf} * failed
            invalid multinomial distribution
            logits sum to NaN
            Detected inf/nan
            GGML_ASSERT(iter != probs.end()) failed
            unsupported value: NaN
            {Assertion|Assert} * isnan
            {found|detected|encountered} {NaN|NaNs} in
            {inf/nan|NaN/inf|NaN or inf|inf or NaN} {detected|found|values|in}
            {probs|probabilities|logprobs|embeddings} {contain|contains} {NaN|inf}
            Expected parameter {probs|logits} * found invalid values
            # llama.cpp's sampler finds no token when every probability is NaN.
            {llama_sampler_dist_apply|llama-sampler.cpp|llama-sampling.cpp} * Assertion found failed
            Assertion failed: found * {llama_sampler_dist_apply|llama-sampler.cpp|llama-sampling.cpp}
            Failed to sample token & nan
            found {nan|inf} value at block
            Assertion {input[0] != 0|cumdist * 0} failed
        """,
        generic="""
            {contain|contains|containing|produced|got|is|are|returned|float} {NaN|NaNs}
            {NaN|NaNs} {detected|found|encountered|values}
            {float16|fp16} overflow
        """,
    ),
    Signature(
        "quantization-unsupported",
        decisive="""
            type {fp8e4nv|fp8e4b15|fp8e5} not supported in this architecture
            fp8e4nv data type is not supported
            is not supported for quantization method
            Conversion from/to f8e4m3nv is only supported
        """,
        clear="""
            {quantization|quant} {method|scheme|type|config|format} * not {currently |}supported
            {unsupported|unknown|invalid} {quant|quantization|quantize|quant_method}
            {quantization|quantize|quantized} * {is|are} {not|currently not|not yet|only} supported
            {not|doesn't} support * {quantization|quantized|bitsandbytes|awq|gptq|fp8|mxfp4}
            Quantization method specified in the model config * does not match
            Cannot find the config file for {awq|gptq|awq_marlin|gptq_marlin|bitsandbytes}
            {fp8|mxfp4|nvfp4|marlin|awq|gptq} * {requires|only supported on} * {capability|GPU|GPUs|Hopper}
            torch._scaled_mm is only supported on
            Marlin does not support
            Unsupported weight quantization method
            {quantization|Quantization method} * {is not implemented|is not available on}
            {AWQ|GPTQ|Marlin} * kernel {can't be used|does not have a valid}
            not supported with * quantization
            {compressed-tensors|GPTQMarlinLinear} only supports
            MoE is only supported for unquantized
            Quantize is set to * but received
            Failed to find a kernel that can implement the * linear layer
            No compressed-tensors compatible scheme was found
            {GPU is required|A GPU is needed} * {quantize|quantization|quantized}
            CUDA is required but not available for bitsandbytes
            cublasLt ran into an error
            Cannot load {gptq|awq|marlin|exl2} weight
            {tensor|gguf_init_from_file} * {has invalid ggml type|of type * has been removed}
            V cache quantization requires flash_attn
            make sure the model is already quantized
            {fp8|mxfp4|nvfp4|fp4|marlin|awq|gptq} * {is|are} {only|not} supported {on|for|in|by|with}
            {fp8|mxfp4|nvfp4|fp4} * requires * {Blackwell|sm89|sm90|sm100|Ada}
            {GPU|XPU} is needed for * quantization
            {ggml|quant|tensor} type * {is not supported|no longer supported}
            {invalid|unknown|unsupported|unrecognized} {ggml|tensor} type
            {Unsupported|invalid} {weight_bits|num_bits|group_size|group size}
            Only * bit * quantization is supported
            Found modules on cpu/disk. Using Exllama
            Repacking * as Marlin is not supported
            no weight format accepts tensors
        """,
        likely="""
            KeyError * {qweight|qzeros|g_idx|absmax|weight_scale|weight_scale_inv|SCB}
            {RuntimeError|AssertionError}: weight * qweight does not exist
            KeyError * {scales|weight_packed|input_scale|quant_state|quant_map|w2_weight|w13_weight} & layers
            {no module or parameter named|no attribute} * {qweight|qzeros|weight_scale}
            {no module or parameter named|no attribute} * {weight_scale_inv|weight_packed}
            {qweight|qzeros} doesn't have any device set
            No compiled {cutlass_scaled_mm|nvfp4}
            {size_n|size_k} * is not divisible by {tile_n_size|tile_size|min_thread_n}
            Invalid thread config
            not implemented for {Float8_e4m3fn|Float8_e5m2}
            No valid * GEMM tactic
            {infeatures|in_features} must be divisible by * {outfeatures|out_features|group_size}
            {gguf|ggml} * {unsupported|unknown} {file type|ftype}
            No {fp8|nvfp4|mxfp4|mxfp8|int8|int4|wna16} * backend supports
            {unsupported|only supported} * quantization_config
        """,
        generic="""
            {quantization|quantized|quantize|quant|bitsandbytes} * {not supported|unsupported|not implemented}
            {awq|gptq|fp8|mxfp4|nvfp4|marlin} * {not supported|unsupported|not implemented}
            {gguf|int4|int8|w8a8|w4a16} * {not supported|unsupported|not implemented}
            {quantization|quantized|bitsandbytes|awq} * {only supports|only support|not support}
            {gptq|fp8|marlin} * {only supports|only support|not support}
            {unsupported|only support|only supports} * {quantization|quantized|bits|awq|gptq|fp8}
            {quantization|quantized|quantizing} * {requires|needs} {a|an} * {GPU|CUDA}
            {BitAndBytes|bnb|torchao|exl2|compressed-tensors} * {not supported|unsupported}
            {4bit|8bit|4-bit|8-bit} * {not supported|unsupported}
        """,
    ),
    Signature(
        "parallel-indivisible",
        clear="""
            divisible by * {tensor parallel|tensor parallelism|tp|num_shards|mp_size|world_size|ep_size}
            divisible by * number of {GPUs|shards|devices}
            experts * divisible by ep
            {heads|head_num} * {divisible|divided evenly|evenly divided} * {tp|GPUs|ranks|devices}
            is not compatible with sharding on
            size is not aligned with the quantized weight shape
            {input_size_per_partition|output_size_per_partition} * is not divisible by
            divisible by * {tp_size|tensor_parallel_size|tensor_model_parallel_size}
            divisible by * {worldSize|num_gpus|TP degree}
            Tensor Parallelism is not implemented for * not divisible
            {tensor parallel size|tp_size|tp|world_size} * must {divide|evenly divide|be divisible by}
            can be caused by too large tensor parallel size
            {uneven|unevenly} * {heads|sharding|split} * {not supported|not support}
        """,
        likely="""
            AssertionError * is not divisible by
            {output_size|input_size} of * is not divisible by weight quantization
            assert * {tp|tp_size|attn_tp_size|world_size|tensor_para_size|mp_size} == 0
            assert tp_size % * heads == 0
            {Assertion fail|check failed} * head_num * {tp_size|tensor_para}
            assert * {tp_size|world_size|num_shards|tp} == 0 & AssertionError
            {heads|head_num|kv_head_num} * multiple of * {tp|tensor parallel|world_size|GPUs}
            tp should be 2 n
            {tp|tp_size|world_size|tensor parallel size} * be a power of {2|two}
            {tp_size|tensor parallel size} * {greater|larger} than * {experts|heads}
        """,
        generic="""
            {heads|head_num|experts} * {divisible|divided|divide} * {shards|ranks|parallel}
            {vocab_size|intermediate_size} * {divisible|divided|divide} * {shards|ranks|parallel}
            {heads|head_num} * {is|are} not {evenly |}divisible
            {is not evenly divisible by|cannot be divided by}
            {heads|experts|layers} * {split|divided|distributed|sharded} evenly
        """,
    ),
)
