"""Saves quantised miniatures in the layouts of their tools, with what transformers computes from those weights.

Run it with the transformers engine's Python: packed.py SMOLLM OUT NAME ...
"""

import json
import logging
import random
import sys
from functools import partial
from pathlib import Path

import miniatures
import references
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn
ONE = torch.tensor(1.0)
PROMPTS = 4
BEST = 5


def in_blocks(values, rows, columns):
    """The largest size in each block, and a function that spreads such a table over the values."""
    largest = values.view(-1, rows, values.shape[1] // columns, columns).abs().amax((1, 3))
    return largest, lambda table: table.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def to_fp4(values):
    """The nearest 4-bit floats, two in a byte; and their values."""
    codes = (values[..., None] - FP4).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), FP4[codes]


def to_words(numbers, bits):
    """Packs the last dimension into 32-bit words, the first number lowest."""
    shifted = numbers.long().reshape(*numbers.shape[:-1], -1, 32 // bits) << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


# Each of these returns the tensors that stand for a matrix, and the matrix that they hold.
def scaled(values, block=None, scale="weight_scale", dtype=FP8, **more):
    """`block` is None for one scale in all, and "row" for one in each row."""
    sizes = {None: values.shape, "row": (1, values.shape[1])}.get(block, block)
    largest, spread = in_blocks(values, *sizes)
    scales = largest / (448 if dtype == FP8 else 127)
    stored = values / spread(scales)
    stored = (stored if dtype == FP8 else stored.round()).to(dtype)
    return {"weight": stored, scale: scales if block else scales[0, 0], **more}, stored.float() * spread(
        scales
    )


def mxfp8(values):
    largest, spread = in_blocks(values, 1, 32)
    exponents = (largest / 448).log2().ceil()
    stored = (values / spread(exponents.exp2())).to(FP8)
    tensors = {"weight": stored, "weight_scale_inv": (exponents + 127).to(torch.uint8)}
    return tensors, stored.float() * spread(exponents.exp2())


def integers(values, bits, zero):
    largest, spread = in_blocks(values, 1, 64)
    scales = (largest / 2 ** (bits - 1)).half()
    numbers = (values / spread(scales) + zero).round().clamp(0, 2**bits - 1)
    return numbers, scales, (numbers - zero) * spread(scales)


def gptq(values, bits=4):
    """With its columns in another order, as `desc_act` leaves them."""
    order = torch.randperm(values.shape[1])
    zero = 2 ** (bits - 1)
    numbers, scales, held = integers(values[:, order], bits, zero)
    back = order.argsort()
    tensors = {
        "qweight": to_words(numbers[:, back], bits).T,
        "qzeros": to_words(torch.full(scales.T.shape, zero - 1), bits),
        "scales": scales.T,
        "g_idx": (back // 64).to(torch.int32),
    }
    return tensors, held[:, back]


def pack_quantized(values, zero=8):
    numbers, scales, held = integers(values, 4, zero)
    tensors = {"weight_packed": to_words(numbers, 4), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor(values.shape)
    if zero != 8:
        tensors["weight_zero_point"] = to_words(torch.full(scales.T.shape, zero), 4).T
    return tensors, held


def nvfp4(values, by_modelopt=True):
    largest, spread = in_blocks(values, 1, 16)
    overall = largest.max() / (6 * 448)
    scales = (largest / 6 / overall).to(FP8)
    packed, held = to_fp4(values / spread(scales.float() * overall))
    tensors = {"weight": packed, "weight_scale_2": overall, "input_scale": ONE}
    if not by_modelopt:
        tensors = {
            "weight_packed": packed,
            "weight_global_scale": 1 / overall[None],
            "input_global_scale": ONE,
        }
    return {**tensors, "weight_scale": scales}, held * spread(scales.float() * overall)


def mixed(values):
    return nvfp4(values, False) if values.shape[0] == 128 else scaled(values, "row")


def group(format, **weights):
    return {"targets": ["Linear"], "format": format, "weights": {"symmetric": True, **weights}}


def compressed(format, *groups, **weights):
    named = {f"group_{index}": each for index, each in enumerate(groups or [group(format, **weights)])}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": named,
        "ignore": ["lm_head"],
    }


def modelopt(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}


FLOAT_8 = {"type": "float", "num_bits": 8}
INT_4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
FLOAT_4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
GPTQ = {"bits": 4, "group_size": 64, "desc_act": True}
BLOCKS = partial(scaled, block=(64, 64), scale="weight_scale_inv")
STATIC = partial(scaled, input_scale=ONE)
# By name: the family, how a matrix is stored, the description, and the file for that if not config.json.
LAYOUTS = {
    "fp8-blocks": ("qwen3", BLOCKS, {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "fp8-tensors": ("llama", STATIC, {"quant_method": "fp8", "activation_scheme": "static"}),
    "bsgemm-moe": ("qwen3_moe", BLOCKS, {"quant_method": "bsgemm-moe", "weight_block_size": [64, 64]}),
    "mxfp8": ("qwen3", mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "gptq": ("llama", gptq, {"quant_method": "gptq", **GPTQ}),
    "gptq-side-file": ("llama", partial(gptq, bits=2), {**GPTQ, "bits": 2}, "quantize_config.json"),
    "float-quantized": ("llama", STATIC, compressed("float-quantized", **FLOAT_8, strategy="tensor")),
    "naive-quantized": (
        "llama", partial(scaled, block="row"), compressed("naive-quantized", **FLOAT_8, strategy="channel")
    ),
    "int-quantized": (
        "llama",
        partial(STATIC, block="row", dtype=torch.int8),
        compressed("int-quantized", type="int", num_bits=8, strategy="channel"),
    ),
    "pack-quantized": (
        "llama", partial(pack_quantized, zero=7), compressed("pack-quantized", **INT_4, symmetric=False)
    ),
    "nvfp4-pack-quantized": (
        "qwen3_moe", partial(nvfp4, by_modelopt=False), compressed("nvfp4-pack-quantized", **FLOAT_4)
    ),
    "mixed-precision": (
        "qwen3",
        mixed,
        compressed(
            "mixed-precision",
            group("float-quantized", **FLOAT_8, strategy="channel"),
            group("nvfp4-pack-quantized", **FLOAT_4),
        ),
    ),
    "modelopt-fp8": ("llama", STATIC, modelopt("FP8"), "hf_quant_config.json"),
    "modelopt-nvfp4": ("llama", nvfp4, modelopt("NVFP4"), "hf_quant_config.json"),
    "mxfp4": ("gpt_oss", None, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
}  # fmt: skip


def pack_matrices(weights, pack):
    """The checkpoint's tensors, and the weights that they hold."""
    stored, held = dict(weights), dict(weights)
    for name in weights:
        if name.endswith("_proj.weight"):
            tensors, held[name] = pack(stored.pop(name))
            stored |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
    return stored, held


def pack_experts(weights):
    """As OpenAI publishes gpt-oss: the experts in MXFP4, and the rest in bfloat16."""
    stored = {}
    for name, values in weights.items():
        if not name.endswith("_proj"):
            stored[name] = values.bfloat16()
            continue
        blocks = values.transpose(1, 2).unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
        stored[f"{name}_blocks"], _ = to_fp4(blocks / exponents.exp2()[..., None])
        stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    return stored


def save(weights, folder):
    tensors = {name: tensor.clone().contiguous() for name, tensor in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def make(name, smollm, folder):
    family, pack, described, *side_file = LAYOUTS[name]
    folder.mkdir(parents=True)
    text = miniatures.text_config(f"{family}+wide", references.save_byte_pairs(smollm, folder))
    text["num_hidden_layers"] = 2
    if "num_experts_per_tok" in text:  # Every expert is used, since rounding could change which are.
        text |= {"num_experts_per_tok": 4, "norm_topk_prob": True}
    config = miniatures.whole_config(family, text)
    miniatures.save(miniatures.build(config), config, folder)
    weights = load_file(folder / "model.safetensors")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    if pack:
        stored, held = pack_matrices(weights, pack)
        save(held, folder)
        model = load()
    else:
        stored = pack_experts(weights)
    (folder / "model.safetensors").unlink()  # The loaded model may still map it.
    save(stored, folder)
    if side_file:
        (folder / side_file[0]).write_text(json.dumps(described))
    else:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    if not pack:  # transformers unpacks this format itself.
        model = load(quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    return answers(model, Tokenizer.from_file(str(folder / "tokenizer.json")))


def answers(model, tokenizer):
    """For some prompts, the best log-probabilities of the next token; and one greedy reply."""
    generator = random.Random(0)
    cases = []
    for _ in range(PROMPTS):
        prompt = " ".join(generator.choices(references.WORDS, k=20))
        with torch.no_grad():
            logits = model(torch.tensor([tokenizer.encode(prompt).ids])).logits[0, -1]
        cases.append({"prompt": prompt, "logprobs": logits.log_softmax(0).topk(BEST).values.tolist()})
    prompt, _, tokens = references.best_case(model, tokenizer, generator, str)
    return {"next": cases, "prompt": prompt, "tokens": len(tokens), "text": tokenizer.decode(tokens)}


def main(smollm, out, *names):
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()
    for name in names:
        expected = make(name, Path(smollm), Path(out, name))
        Path(out, f"{name}.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(*sys.argv[1:])
