"""Makes adapters with the real peft, and its answers for them. One process answers a call on each line."""

import gc
import importlib
import json
import sys
import traceback
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SMALL, "intermediate_size": 128, "num_key_value_heads": 2}
VISION = {**SMALL, "model_type": "clip_vision_model", "intermediate_size": 64, "image_size": 28}
BASES = {
    "llama": ("llama", {**DECODER, "tie_word_embeddings": False}),
    "tied": ("qwen2", {**DECODER, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {**SMALL, "bos_token_id": 0, "eos_token_id": 0}),
    "llava": ("llava", {"text_config": {**DECODER, "model_type": "llama"}, "vision_config": VISION}),
}


def load(folder, **options):
    has_vision = "vision_config" in Path(folder, "config.json").read_text()
    kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, **options)


def make_base(folder, family, storage=None):
    model_type, sizes = BASES[family]
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    kind = (
        transformers.AutoModelForImageTextToText if family == "llava" else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = kind.from_config(config).to(torch.bfloat16)
    if storage == "pickle":
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))
    elif storage in ("4bit", "8bit"):
        model.save_pretrained(plain := f"{folder}-plain")
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        quantized = transformers.BitsAndBytesConfig(**nf4 if storage == "4bit" else {"load_in_8bit": True})
        load(plain, quantization_config=quantized, device_map="cpu").save_pretrained(folder)
    else:
        model.save_pretrained(folder, max_shard_size="60KB")
    Path(folder, "tokenizer.json").write_text("{}")


def _adapt(model, options, size):
    """Noise stands in for training."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.get_peft_config({"peft_type": "LORA", **options}))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return adapted.eval()


def _logits(model):
    return model(input_ids=torch.arange(model.get_input_embeddings().weight.shape[0])[None]).logits


def make_adapter(base, folder, options, vocabulary=None, pickled=False):
    """Returns how far it moves the logits. They are those of the adapter as it was trained, not merged."""
    model = load(base)
    if getattr(model, "hf_quantizer", None):
        model = model.dequantize().float()
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    before = _logits(model)
    adapted = _adapt(model, options, 0.05)
    adapted.save_pretrained(folder, safe_serialization=not pickled)
    torch.save(after := _logits(adapted), f"{folder}.logits")
    return (after - before).abs().max().item()


def distance(copy, adapter):
    """Of the copy's logits from the adapter's."""
    model, report = load(copy, output_loading_info=True)
    assert not any(report.values()), report
    return (_logits(model) - torch.load(f"{adapter}.logits")).abs().max().item()


def changed_tensors(base, copy):
    before, after = (
        {
            name: tensor
            for path in Path(folder).glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }
        for folder in (base, copy)
    )
    return sorted(n for n, t in after.items() if t.dtype != before[n].dtype or not torch.equal(t, before[n]))


def make_chat_adapter(base, folder, template, messages, length):
    """With a template of its own. Returns the greedy text without and with the adapter."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), load(base)
    tokenizer.chat_template = template
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def greedy(model):
        tokens = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    before = greedy(model)
    adapted = _adapt(
        model, {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "lora_alpha": 16}, 0.06
    )
    adapted.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return before, greedy(adapted)


def merge(job_file):
    """The worker's own function, without a new process for each adapter."""
    job = json.loads(Path(job_file).read_text())
    del job["libraries"]
    importlib.import_module("launcher.workers.merging.merged_tensors").merge(**job)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    gc.freeze()  # as in the worker
    sys.path.append(str(ROOT))
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            answer = {"answer": globals()[function](*arguments)}
        except (Exception, SystemExit):
            answer = {"failure": traceback.format_exc()}
        print(f"\n@stoker {json.dumps(answer)}", flush=True)
