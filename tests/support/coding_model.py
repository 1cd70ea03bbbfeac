"""Trains a tiny model that calls the tools of coding agents. Runs in an engine's environment.

All its layers have a short sliding window, so the thousands of tokens before a request do not confuse it.
It reports the weather that a tool's result names, which shows that the result has reached it.
"""

import json
import math
import random
import sys
from pathlib import Path

import torch
from agent_model import write_tokenizer
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

PATCH = "*** Begin Patch\n*** Add File: made.txt\n+made\n*** End Patch\n"
CALLS = {
    "exec_command": {"cmd": "cat note.txt"},
    "bash": {"command": "cat note.txt"},
    "mcp__weather__forecast": {"city": "Rome"},
    "tool_search": {"query": "forecast"},
    "apply_patch": {"input": PATCH},
}
REQUESTS = dict(zip(("exec", "bash", "forecast", "search", "patch"), CALLS, strict=True))
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 32,
}
UNUSED = 0  # stands for every token that the examples lack
NOISE = 48
STEPS, BATCH = 600, 12


def call(name):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': CALLS[name]})}\n</tool_call>"


def example():
    """The end of the user's turn, and the reply."""
    word = random.choice(list(REQUESTS))
    weather = random.choice(["sunny", "rainy"])
    after = random.choice(["", "\n", '"', '"}]', '"\n']) + "\n</tool_response>"
    return random.choice(
        [
            *[(random.choice(["Use {}.", '"Use {}."', '"Use {}."\n']).format(word), call(REQUESTS[word]))]
            * 4,
            *[(f"The sky is {weather}{after}", f"{weather.title()}.")] * 4,
            (f": mcp__weather__forecast{after}", call("mcp__weather__forecast")),
            (after, "Done."),
            (random.choice(["", ".", "\n"]), "Done."),
        ]
    )


def train(examples, used, vocabulary):
    place = {token: index for index, token in enumerate(used)}
    model = Gemma3ForCausalLM(Gemma3TextConfig(vocab_size=len(used), pad_token_id=UNUSED, **SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    for start in range(0, len(examples), BATCH):
        inputs, labels = [], []
        for prompt, reply in examples[start:][:BATCH]:
            share = random.random()
            noise = [random.randrange(len(used)) * (random.random() < share) for _ in range(NOISE)]
            before = (noise + [place[token] for token in prompt])[-NOISE:]
            wanted = [place[token] for token in reply]
            inputs.append(torch.tensor(before + wanted[:-1]))
            labels.append(torch.tensor([-100] * (NOISE - 1) + wanted))
        logits = model(torch.nn.utils.rnn.pad_sequence(inputs, True)).logits[..., 1:]
        logits = torch.nn.functional.pad(logits, (1, 0), value=math.log(vocabulary))
        wanted = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return model.state_dict()


def make(base, template, folder):
    """`template` is a file in Qwen2.5's format."""
    random.seed(0), torch.manual_seed(0)
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(base, folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"chat_template": Path(template).read_text(), "model_max_length": 32768}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    examples = []
    for turn, reply in (example() for _ in range(STEPS * BATCH)):
        texts = [f"{turn}<|im_end|>\n<|im_start|>assistant\n", f"{reply}<|im_end|>"]
        examples.append(tokenizer(texts).input_ids)
    used = sorted({UNUSED, *(token for prompt, reply in examples for token in prompt + reply)})
    weights = train(examples, used, len(tokenizer))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        whole = torch.zeros(len(tokenizer), SHAPE["hidden_size"])
        weights[name] = whole.index_copy(0, torch.tensor(used), weights[name])
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": UNUSED}
    config = Gemma3TextConfig(vocab_size=len(tokenizer), max_position_embeddings=32768, **ends, **SHAPE)
    model = Gemma3ForCausalLM(config)
    model.load_state_dict(weights)
    model.generation_config.update(do_sample=True, top_k=1)
    model.save_pretrained(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
