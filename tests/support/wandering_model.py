"""Makes a model that writes random characters, whatever it is asked. Runs in an engine's environment.

Under a grammar it tries all that is allowed. It favours the characters that close things, and so comes to an end.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

WIDTH = 64
LOGITS = {
    '"': 3,
    "}": 3,
    "]": 3,
    ",": 2,
    "\\": 2,
    "<|im_end|>": 3,
    "<tool_call>": 3.5,
    "</tool_call>": 3,
    "</think>": 4,
    "<think>": 0,
}
ONE_CHARACTER, LONGER = 0, -7.5
PART_OF_A_CHARACTER = -20  # In free text, older builds of llama.cpp fail at a stray one.


def logit(text):
    if "\ufffd" in text:
        return PART_OF_A_CHARACTER
    return LOGITS.get(text, ONE_CHARACTER if len(text) == 1 and text.isascii() else LONGER)


def make(tokenizer_from, folder):
    (folder := Path(folder)).mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(tokenizer_from, name), folder / name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    logits = torch.tensor([logit(tokenizer.decode([token])) for token in range(len(tokenizer))])
    shape = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(logits), max_position_embeddings=4096, bos_token_id=1, eos_token_id=2, **shape
        )
    )
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(1)
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.lm_head.weight.copy_(logits[:, None] / WIDTH)
    model.save_pretrained(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
