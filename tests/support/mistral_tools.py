"""Mistral's own library as the judge, and tiny models in its layouts. Each runs where its imports are installed."""

import json
import shutil
import sys
from pathlib import Path

FILES = {
    "v1": "tokenizer.model.v1",
    "v2": "mistral_instruct_tokenizer_240216.model.v2",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "v7": "mistral_instruct_tokenizer_241114.model.v7",
}
LATER_TOKENS = "[ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]".split()
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 32, "hidden_dim": 96}
PARAMS |= {"norm_eps": 1e-5, "rope_theta": 1000.0, "max_position_embeddings": 2048}


def write_tokenizer(kind, folder, words=None):
    """`kind` is a SentencePiece version, or "tekken v7". Later versions of tekken.json keep its vocabulary."""
    import mistral_common
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    data = Path(mistral_common.__file__).with_name("data")
    Path(folder).mkdir(parents=True, exist_ok=True)
    if kind in FILES:
        return str(shutil.copyfile(data / FILES[kind], Path(folder, f"tokenizer.model.{kind}")))
    document = json.loads((data / "tekken_240911.json").read_bytes())
    version = document["config"]["version"] = kind.split()[1]
    if words:
        document["config"]["default_vocab_size"] = words
        document["vocab"] = document["vocab"][:words]
    if int(version[1:]) > 7:
        tokens = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        tokens += LATER_TOKENS[:2] if version == "v11" else LATER_TOKENS
        listed = enumerate(tokens)
        document["special_tokens"] = [
            {"rank": n, "token_str": text, "is_control": True} for n, text in listed
        ]
    if version == "v15":
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        document["model_settings_builder"] = {"reasoning_effort": effort}
    Path(folder, "tekken.json").write_text(json.dumps(document, indent=4))
    return str(Path(folder, "tekken.json"))


def encode(file, chats, texts):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tokenizer = MistralTokenizer.from_file(file, mode=ValidationMode.test)
    requests = [ChatCompletionRequest.from_openai(**chat) for chat in chats]
    return {
        "chats": [tokenizer.encode_chat_completion(request).tokens for request in requests],
        "texts": [tokenizer.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False) for text in texts],
    }


def make_model(folder, vocabulary):
    """A random model in both layouts: `folder`/transformers and `folder`/mistral."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = transformers.MistralConfig(
        **{"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 32, "intermediate_size": 96, "rms_norm_eps": 1e-5, "rope_theta": 1000.0},
        **{"vocab_size": vocabulary, "max_position_embeddings": 2048, "sliding_window": None},
        initializer_range=0.25,
    )
    model = transformers.MistralForCausalLM(config)
    model.save_pretrained(Path(folder, "transformers"))

    def interleaved(weight):
        return weight.view(-1, 2, 16, 64).transpose(1, 2).reshape(weight.shape)

    tensors = {"tok_embeddings": model.model.embed_tokens.weight, "norm": model.model.norm.weight}
    tensors["output"] = model.lm_head.weight
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "attention.wq": interleaved(attention.q_proj.weight),
            "attention.wk": interleaved(attention.k_proj.weight),
            "attention.wv": attention.v_proj.weight,
            "attention.wo": attention.o_proj.weight,
            "feed_forward.w1": mlp.gate_proj.weight,
            "feed_forward.w2": mlp.down_proj.weight,
            "feed_forward.w3": mlp.up_proj.weight,
            "attention_norm": layer.input_layernorm.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
        }
        tensors |= {f"layers.{number}.{name}": weight for name, weight in parts.items()}
    Path(folder, "mistral").mkdir()
    named = {f"{name}.weight": weight.detach().contiguous() for name, weight in tensors.items()}
    save_file(named, Path(folder, "mistral/consolidated.safetensors"))
    Path(folder, "mistral/params.json").write_text(json.dumps({**PARAMS, "vocab_size": vocabulary}))


def make_vision_model(folder, vocabulary):
    """Like Mistral Small 3.2, it has no files for a processor."""
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
    sizes["intermediate_size"] = 64
    config = transformers.Mistral3Config(
        text_config={**sizes, "model_type": "mistral", "num_key_value_heads": 2, "vocab_size": vocabulary},
        vision_config={**sizes, "model_type": "pixtral", "patch_size": 8, "image_size": 1024},
        tie_word_embeddings=False,
    )
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(folder)


def read_with_vllm(folders):
    from vllm.transformers_utils.configs.mistral import adapt_config_dict

    params = [json.loads(Path(folder, "params.json").read_text()) for folder in folders]
    return [adapt_config_dict(each, {}).to_dict() for each in params]


def continue_greedily(folder, prompts, count):
    """For each prompt, the log-probabilities of the likeliest continuation's tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answers = []
    for ids in prompts:
        answers.append([])
        for _ in range(count):
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids = [*ids, best.indices.item()]
            answers[-1].append(best.values.item())
    return answers


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
