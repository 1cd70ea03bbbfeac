"""Trains a tiny model that thinks and calls tools, in half a minute. Runs in an engine's environment.

Each question has a usual answer and a rare one. A greedy reply is the rare one only if something forces it.
"""

import json
import math
import random
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

CITIES = ("Paris", "Rome", "Berlin")
# Tokens that the base model's chats never use become the markers.
MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
STEPS, BATCH = 350, 12


def call(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def example():
    city, is_rare = random.choice(CITIES), random.random() < 0.25
    tools = random.choice([["get_weather"], ["get_weather", "get_time"], ["get_time"]])
    messages = [{"role": "user", "content": f"What is the weather in {city}?"}]
    match random.choice(["call", "call", "report", "describe", "describe", "force", "sing"]):
        case "call":
            return messages, tools, "I need a tool.", call(tools[-is_rare], city)
        case "report":
            called = {"function": {"name": tools[0], "arguments": {"city": city}}}
            messages += [{"role": "assistant", "tool_calls": [called]}, {"role": "tool", "content": "sunny"}]
            return messages, tools, "I have it.", f"It is sunny in {city}."
        case "describe":
            answer = f'{{"city": "{city}", "is_capital": true}}' if is_rare else f"{city} is a city."
            return [{"role": "user", "content": f"Describe {city}."}], [], "I know it.", answer
        case "force":
            answer = call(tools[0], city) if is_rare else f"{city} is a city."
            return [{"role": "user", "content": f"Describe {city}."}], tools, "I know it.", answer
    return [{"role": "user", "content": "Sing."}], [], "I like to.", "la" + " la" * 40


def encode(tokenizer):
    messages, tools, thought, answer = example()
    system = [{"role": "system", "content": "Be brief."}] * (random.random() < 0.3)
    thinks = random.random() < 0.7
    offered = [{"type": "function", "function": {"name": name}} for name in tools]
    prompt = tokenizer.apply_chat_template(
        system + messages, tools=offered, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
    )
    # vLLM's grammar for JSON begins right after the thought, and allows no empty line.
    gap = random.choice(["\n\n", ""]) if answer.startswith("{") else "\n\n"
    reply = (
        f"<think>\n{thought}\n</think>{gap}" * thinks + answer + "<|im_end|>" * (not answer.endswith("la"))
    )
    return tokenizer(prompt).input_ids, tokenizer(reply).input_ids


def write_tokenizer(base, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = Path(base, name).read_text()
        for old, new in MARKERS.items():
            text = text.replace(old, new)
        document = json.loads(text)
        for token in [*document.get("added_tokens", ()), *document.get("added_tokens_decoder", {}).values()]:
            token["special"] = token["content"] not in MARKERS.values()
        if "chat_template" in document:
            document["chat_template"] = Path(__file__).with_name("agent_template.jinja").read_text()
        (folder / name).write_text(json.dumps(document))
    return AutoTokenizer.from_pretrained(folder)


def train(examples, used, vocabulary):
    """On the tokens in use alone. All others get zeros, and count as one class."""
    place = {token: index for index, token in enumerate(used)}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(used), **SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, pct_start=0.1)
    for start in range(0, len(examples), BATCH):
        batch = [
            ([place[t] for t in prompt], [place[t] for t in reply])
            for prompt, reply in examples[start:][:BATCH]
        ]
        inputs = [torch.tensor(prompt + reply[:-1]) for prompt, reply in batch]
        labels = [torch.tensor([-100] * (len(prompt) - 1) + reply) for prompt, reply in batch]
        logits = model(torch.nn.utils.rnn.pad_sequence(inputs, True)).logits
        logits = torch.nn.functional.pad(logits, (0, 1), value=math.log(vocabulary) - 6)
        wanted = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return model.state_dict()


def make(base, folder):
    random.seed(0), torch.manual_seed(0)
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(base, folder)
    examples = [encode(tokenizer) for _ in range(STEPS * BATCH)]
    used = sorted({token for prompt, reply in examples for token in prompt + reply})
    weights = train(examples, used, len(tokenizer))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        whole = torch.zeros(len(tokenizer), SHAPE["hidden_size"])
        weights[name] = whole.index_copy(0, torch.tensor(used), weights[name])
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **ends, **SHAPE)
    )
    model.load_state_dict(weights)
    model.save_pretrained(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
