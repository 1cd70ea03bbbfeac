"""Makes checkpoints and reference answers. Runs in an engine's environment: see `in_torch`."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

REMOTE_CODE = Path(__file__).parents[1] / "stand_ins/remote_code"


def start_from(source, folder, **changes):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(source).iterdir():
        if path.suffix in (".json", ".txt"):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder, load_file(Path(source, "model.safetensors"))


def load_all(folder):
    return {
        name: tensor
        for path in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def load_model(folder, **options):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )


def greedy(folder, prompts, lengths):
    tokenizer, model = load_model(folder)
    answers = []
    for prompt, length in zip(prompts, lengths, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        tokens = model.generate(**inputs, max_new_tokens=length, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ].tolist()
        tokens = [token for token in tokens if token != model.generation_config.eos_token_id]
        answers.append(
            {
                "tokens": tokens,
                "text": tokenizer.decode(tokens, clean_up_tokenization_spaces=False),
            }
        )
    return answers


def greedy_from_encoder(folder, prompts, length):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    options = {"max_new_tokens": length, "do_sample": False, "num_beams": 1}
    replies = (model.generate(**tokenizer(prompt, return_tensors="pt"), **options)[0] for prompt in prompts)
    return [
        tokenizer.decode(r, skip_special_tokens=True, clean_up_tokenization_spaces=False) for r in replies
    ]


def greedy_until_a_tie(folder, prompts, length):
    """Another engine's rounding may break a near tie the other way, so each text ends before its first one."""
    tokenizer, model = load_model(folder)
    answers = []
    for prompt in prompts:
        given, written = tokenizer(prompt).input_ids, []
        while len(written) < length:
            best = model(torch.tensor([given + written])).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < 0.05:
                break
            written.append(int(best.indices[0]))
        answers.append({"prompt": given, "text": tokenizer.decode(written), "length": len(written)})
    return answers


def prompt_logprobs(folder, prompts):
    tokenizer, model = load_model(folder)
    rows = [torch.tensor(tokenizer(prompt).input_ids) for prompt in prompts]
    return [
        model(row[None]).logits[0, :-1].log_softmax(-1).gather(1, row[1:, None])[:, 0].tolist()
        for row in rows
    ]


def same_logits(first, second):
    tokens = torch.arange(100, 120)[None]
    return torch.equal(*(load_model(folder)[1](tokens).logits for folder in (first, second)))


def gpt2_layers(weights):
    """GPT-2 stores its matrices transposed."""
    kept = {
        name: tensor for name, tensor in weights.items() if not name.endswith((".attn.bias", "masked_bias"))
    }
    return {
        name: tensor.T.contiguous() if ".c_" in name and tensor.dim() == 2 else tensor
        for name, tensor in kept.items()
    }


def make_opt(gpt2, folder):
    from transformers import OPTConfig

    folder, weights = start_from(gpt2, folder)
    renames = {
        "transformer.": "model.decoder.", ".h.": ".layers.", "wte": "embed_tokens", "wpe": "embed_positions",
        "ln_1": "self_attn_layer_norm", "ln_2": "final_layer_norm", "ln_f": "final_layer_norm",
        "attn.c_proj": "self_attn.out_proj", "mlp.c_fc": "fc1", "mlp.c_proj": "fc2",
    }  # fmt: skip
    state = {}
    for name, tensor in gpt2_layers(weights).items():
        for old, new in renames.items():
            name = name.replace(old, new)
        if "attn.c_attn" in name:  # Views of one storage, as fused checkpoints have.
            state |= {
                name.replace("attn.c_attn", f"self_attn.{x}_proj"): part
                for x, part in zip("qkv", tensor.chunk(3), strict=True)
            }
        else:
            state[name] = torch.cat([tensor[:2], tensor]) if "embed_positions" in name else tensor
    state["lm_head.weight"] = state["model.decoder.embed_tokens.weight"]
    torch.save(state, folder / "pytorch_model.bin")
    sizes = {
        "vocab_size": 50257,
        "hidden_size": 768,
        "num_hidden_layers": 6,
        "ffn_dim": 3072,
        "num_attention_heads": 12,
    }
    ends = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
    OPTConfig(
        **sizes,
        **ends,
        max_position_embeddings=1024,
        activation_function="gelu_new",
        architectures=["OPTForCausalLM"],
    ).save_pretrained(folder)


def like_metas_opt(source, folder):
    """With the activation and the size of vocabulary that Meta's own have."""
    vocabulary = 50272
    shutil.copytree(source, folder)
    config = json.loads(Path(folder, "config.json").read_text())
    changes = {"activation_function": "relu", "vocab_size": vocabulary}
    Path(folder, "config.json").write_text(json.dumps({**config, **changes}))
    state = torch.load(Path(folder, "pytorch_model.bin"))
    known = state["lm_head.weight"]
    padded = torch.cat([known, known.mean(0).expand(vocabulary - len(known), -1)])
    state["lm_head.weight"] = state["model.decoder.embed_tokens.weight"] = padded
    torch.save(state, Path(folder, "pytorch_model.bin"))


def repeat_key_heads(source, folder):
    """Copies a Llama with one key head for each query head. config.json is written last."""
    source, folder = Path(source), Path(folder)
    others = shutil.ignore_patterns(".*", "*.safetensors", "config.json")
    shutil.copytree(source, folder, ignore=others, dirs_exist_ok=True)
    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    for name, tensor in tensors.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            by_head = tensor.unflatten(0, (key_heads, -1))
            tensors[name] = by_head.repeat_interleave(heads // key_heads, 0).flatten(0, 1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({**config, "num_key_value_heads": heads}))


def make_random(tokenizer_from, folder, kind, sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder, _ = start_from(tokenizer_from, folder)
    torch.manual_seed(0)
    small = {
        "vocab_size": 49152,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "initializer_range": 0.3,
    }
    heads = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "eos_token_id": 2,
        "max_position_embeddings": 512,
    }
    AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **{**small, **heads, **sizes})
    ).save_pretrained(folder)


def make_full_size(tokenizer_from, folder, config):
    """Random weights in a real model's shapes. The tokenizer is padded with tokens that are never generated."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = json.loads(Path(tokenizer_from, "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, **ends))
    model.get_output_embeddings().weight.data[len(vocabulary) :] = 0
    model.save_pretrained(folder, max_shard_size="4GB")
    vocabulary |= {f"<padding{id}>": id for id in range(len(vocabulary), config["vocab_size"])}
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(Path(tokenizer_from, "tokenizer_config.json"), Path(folder, "tokenizer_config.json"))


def make_with_prediction_head(tokenizer_from, folder, config):
    """A random Qwen3.5. Its head is a copy of the last layer that reads only the token, and is often right."""
    make_full_size(tokenizer_from, folder, config)
    config = json.loads(Path(folder, "config.json").read_text())
    weights, hidden = load_all(folder), config["hidden_size"]
    (embedding,) = (name for name in weights if "embed_tokens" in name)
    weights[embedding] *= 10  # So that the last token, more than those before it, decides the next.
    last = f"layers.{config['num_hidden_layers'] - 1}."
    head = {f"layers.0.{name.partition(last)[2]}": weights[name].clone() for name in weights if last in name}
    head["fc.weight"] = torch.eye(hidden, 2 * hidden)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"{name}.weight"] = torch.zeros(hidden)
    save_file(weights | {f"mtp.{name}": head[name] for name in head}, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


def make_quantized(source, folder, method):
    """Rounds each linear layer to 8 bits, in the layout that the method's own tools write."""
    weights = {}
    for name, tensor in load_all(source).items():
        if not name.endswith("_proj.weight"):
            weights[name] = tensor
            continue
        stem, (rows, columns), values = name.removesuffix("weight"), tensor.shape, tensor.float()
        if method == "fp8":
            blocks = values.view(rows // 64, 64, columns // 64, 64)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            weights[name] = (blocks / scales).view(rows, columns).to(torch.float8_e4m3fn)
            weights[f"{stem}weight_scale_inv"] = scales.squeeze(3).squeeze(1)
            continue
        groups = values.view(rows, columns // 64, 64)
        scales = groups.abs().amax(2) / 127
        packed = (
            (groups / scales[..., None])
            .round()
            .add(128)
            .to(torch.uint8)
            .view(rows, columns)
            .view(torch.int32)
        )
        if method == "gptq":  # It stores each zero point less one.
            zeros = torch.full((columns // 64, rows), 127, dtype=torch.uint8).view(torch.int32)
            parts = {"qweight": packed.T, "scales": scales.T.half(), "qzeros": zeros}
            parts["g_idx"] = torch.arange(columns, dtype=torch.int32) // 64
        else:
            parts = {
                "weight_packed": packed,
                "weight_scale": scales,
                "weight_shape": torch.tensor(tensor.shape),
            }
        weights |= {stem + part: value.contiguous() for part, value in parts.items()}
    scheme = {"num_bits": 8, "group_size": 64, "strategy": "group", "type": "int", "symmetric": True}
    described = {
        "fp8": {"weight_block_size": [64, 64]},
        "gptq": {"bits": 8, "group_size": 64, "sym": True},
        "compressed-tensors": {"format": "pack-quantized", "config_groups": {"group_0": {"weights": scheme}}},
    }
    start_from(source, folder, quantization_config={"quant_method": method, **described[method]})
    save_file(weights, Path(folder, "model.safetensors"))


def damage(source, folder, how):
    folder, weights = start_from(source, folder)
    if how == "nan":
        weights["model.layers.3.mlp.up_proj.weight"].fill_(float("nan"))
    else:
        weights = {name: tensor for name, tensor in weights.items() if ".layers.3." not in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def make_pickle(source, folder):
    folder, weights = start_from(source, folder)
    torch.save(weights, folder / "pytorch_model.bin")


def as_old_lists(name, weight, kind="nf4", double=False, items=7):
    """What bitsandbytes 0.41 would have saved, and what today's makes of the same weight."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(weight, blocksize=64, compress_statistics=double, quant_type=kind)
    second = state.state2
    nested = (
        [state.offset, [second.absmax, second.code, second.blocksize, False, second.dtype, None, None]]
        if double
        else None
    )
    listed = [state.absmax, state.shape, state.dtype, state.blocksize, nested, kind, state.code][:items]
    todays = {name: packed, **{f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}}
    return {f"{name}.data": packed, f"{name}.quant_state": listed}, todays, dequantize_4bit(packed, state)


def save_as_old_lists(weights, folder):
    state, expected = {}, {}
    for name, tensor in weights.items():
        if tensor.dim() == 2 and (".h." in name or ".layers." in name):
            old, todays, _ = as_old_lists(name, tensor, double=True)
            state, expected = state | old, expected | todays
        else:
            state[name] = expected[name] = tensor
    torch.save(state, folder / "pytorch_model.bin")
    torch.save(expected, folder.with_suffix(".expected"))
    return state


def make_legacy_llama(source, folder):
    folder, weights = start_from(source, folder)
    save_as_old_lists(weights, folder)


def make_shell(gpt2, folder):
    """Returns what safetensors' helper says of the result."""
    from safetensors.torch import _find_shared_tensors

    classes = {"AutoConfig": "shell.ShellConfig", "AutoModelForCausalLM": "shell.Shell4bitForCausalLM"}
    folder, weights = start_from(
        gpt2,
        folder,
        model_type="codeshell",
        architectures=["Shell4bitForCausalLM"],
        auto_map=classes,
        transformers_version="4.31.0",
    )
    shutil.copy(REMOTE_CODE / "shell.py", folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    weights = gpt2_layers(weights)
    try:
        _find_shared_tensors(
            save_as_old_lists({**weights, "lm_head.weight": weights["transformer.wte.weight"]}, folder)
        )
    except AttributeError as error:
        return str(error)


def make_legacy_variants(folder):
    torch.manual_seed(0)
    state, translated, plain = {}, {}, {}
    for kind in ("nf4", "fp4"):
        for double in (False, True):
            for items in (6, 7):
                for dtype, shape in ((torch.float16, (256, 384)), (torch.bfloat16, (33, 37))):
                    name = f"layer.{kind}.{double}.{items}.{shape[0]}.weight"
                    old, todays, plain[name] = as_old_lists(
                        name, torch.randn(shape).to(dtype), kind, double, items
                    )
                    state, translated = state | old, translated | todays
    torch.save(state, Path(folder, "pytorch_model.bin"))
    torch.save(translated, Path(folder, "translated.expected"))
    torch.save(plain, Path(folder, "plain.expected"))


def differences(expected_file, folder):
    """Names whose tensors are not bit for bit the expected ones."""
    expected, actual = torch.load(expected_file), load_all(folder)

    def same(name):
        a, b = expected.get(name), actual.get(name)
        if a is None or b is None or a.dtype != b.dtype:
            return False
        if ".quant_state." in name:
            return json.loads(bytes(a.tolist())) == json.loads(bytes(b.tolist()))
        return torch.equal(a, b)

    assert expected
    return [name for name in sorted(expected.keys() | actual.keys()) if not same(name)]


def all_differences(pairs):
    return [differences(*pair) for pair in pairs]


class RunsCode:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def make_pickle_forms(root):
    torch.manual_seed(0)
    whole, tied = torch.randn(40, 16), torch.randn(8, 8).bfloat16()
    state = {
        "whole": whole,
        "overlap": whole[5:25],
        "turned": whole.T,
        "strided": whole[::2, ::4],
        "tied.a": tied,
        "tied.b": tied,
    }
    state |= {
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 4),
        "counts": torch.arange(5),
        "parameter": torch.nn.Parameter(torch.ones(3)),
    }
    names = list(state)
    forms = {
        "zip": {"pytorch_model.bin": state},
        "old": {"pytorch_model.bin": state},
        "pt": {"model.pt": state, "training_args.bin": {"not": "weights"}},
        "wrapped": {"model.pth": {"state_dict": state, "epoch": 3}},
        "sharded": {
            f"pytorch_model-0000{n + 1}-of-00002.bin": {name: state[name] for name in names[n::2]}
            for n in (0, 1)
        },
        "code": {"pytorch_model.bin": {**state, "trap": RunsCode(str(Path(root, "code-ran")))}},
        "stranger": {"pytorch_model.bin": {**state, "scales": [1.0, 2.0]}},
    }
    for form, files in forms.items():
        Path(root, form).mkdir()
        for name, content in files.items():
            torch.save(content, Path(root, form, name), _use_new_zipfile_serialization=form != "old")
    torch.save(state, Path(root, "expected"))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
