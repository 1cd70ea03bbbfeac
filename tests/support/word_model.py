"""Makes a model that costs almost no time, and writes words without end. Runs in an engine's environment.

It takes tools, fills gaps and has a long context, so that every route can be timed on it.
"""

import json
import re
import sys
from pathlib import Path

import agent_model
import torch
from transformers import LlamaConfig, LlamaForCausalLM

WIDTH = 64
CONTEXT = 32768
GAP_MARKERS = {
    "<jupyter_start>": "<fim_prefix>",
    "<jupyter_text>": "<fim_suffix>",
    "<jupyter_code>": "<fim_middle>",
}


def make(base, folder):
    torch.manual_seed(0)
    (folder := Path(folder)).mkdir(parents=True)
    tokenizer = agent_model.write_tokenizer(base, folder)
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in GAP_MARKERS.items():
            text = text.replace(old, new)
        path.write_text(text)
    shape = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, **ends, **shape)
    )
    others = [id for token, id in tokenizer.get_vocab().items() if not re.fullmatch("Ġ[a-z]+", token)]
    model.lm_head.weight.data[others] = 0
    model.save_pretrained(folder)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
