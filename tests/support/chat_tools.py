"""Small models for chats, and what transformers and tokenizers make of requests. See `in_torch`."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, normalizers

ROOT = Path(__file__).parents[2]
SPECIAL = re.compile(r"<[|\uff5c][^\s<>'\"{}]{1,40}[|\uff5c]>|</?think>|</?tool_call>|\[/?[A-Z_]{4,}\]")
BOS = "<|endoftext|>"


def make_model(tokenizer_from, folder, template, collection, end_tokens):
    """Random weights, and the templates' special tokens. The tokenizer normalises, which llama.cpp's cannot."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = Tokenizer.from_file(f"{tokenizer_from}/tokenizer.json")
    tokenizer.normalizer = normalizers.NFC()
    texts = [template, *(path.read_text() for path in Path(collection).glob("*.jinja") if collection)]
    tokenizer.add_special_tokens(sorted({token for text in texts for token in SPECIAL.findall(text)}))
    tokenizer.add_tokens(["<|plain|>"])
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=end_tokens[0],
        tie_word_embeddings=False,
    )
    model = LlamaForCausalLM(config)
    model.generation_config.eos_token_id = end_tokens
    model.save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": "<|im_end|>"}
    settings["chat_template"] = template
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def chat_tokens(tokenizer, file, chat):
    """OpenAI's arguments are JSON text, and a template's an object. A thought has one of three names."""
    messages = json.loads(json.dumps(chat["messages"]))
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
    continues = chat.get("continue_final_message", False)
    text = tokenizer.apply_chat_template(
        messages,
        tools=chat.get("tools"),
        tokenize=False,
        continue_final_message=continues,
        add_generation_prompt=not continues,
        **chat.get("chat_template_kwargs", {}),
    )
    return file.encode(text, add_special_tokens=False).ids


def prompts(folder, templates, chats):
    """For each template and chat, the tokens of transformers and those of our worker. None is a refusal."""
    sys.path.append(str(ROOT))
    from transformers import AutoTokenizer

    from launcher.workers.openai_api.parameters import Body
    from launcher.workers.openai_api.prompts import PromptBuilder
    from launcher.workers.openai_api.tokenizer_file import follow_file

    file = Tokenizer.from_file(f"{folder}/tokenizer.json")
    plain = AutoTokenizer.from_pretrained(folder)
    ours = AutoTokenizer.from_pretrained(folder)
    follow_file(ours, Path(folder))
    found = {}
    for path in map(Path, templates):
        plain.chat_template = ours.chat_template = path.read_text()
        builder = PromptBuilder(ours, len(ours))
        found[path.stem] = {}
        for name, chat in chats.items():
            results = found[path.stem][name] = {"transformers": None, "worker": None}
            try:
                results["transformers"] = chat_tokens(plain, file, chat)
                results["worker"] = builder.chat(Body(chat, lambda: None), 10**6).tokens
            except Exception as error:
                results["error"] = str(error)
    return found


def answers(folder, requests):
    """The greedy reply to each request. Frequency and presence are penalised as OpenAI defines it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, RepetitionPenaltyLogitsProcessor

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    file = Tokenizer.from_file(f"{folder}/tokenizer.json")
    found = {}
    for name, request in requests.items():
        if "messages" in request:
            prompt = chat_tokens(tokenizer, file, request)
        else:
            prompt = file.encode(request["prompt"]).ids or [tokenizer.bos_token_id]
        ends = [] if request.get("ignore_eos") else model.generation_config.eos_token_id
        ends = [*ends, *request.get("stop_token_ids", ())]
        reply = []
        logprobs = []
        while len(reply) < request["max_tokens"] and not (reply and reply[-1] in ends):
            tokens = torch.tensor([prompt + reply])
            logits = model(tokens).logits[:, -1].detach()
            scores = logits.clone()
            for token, bias in request.get("logit_bias", {}).items():
                scores[0, int(token)] += bias
            scores = RepetitionPenaltyLogitsProcessor(request.get("repetition_penalty", 1.0))(tokens, scores)
            for token, count in Counter(reply).items():
                scores[0, token] -= count * request.get("frequency_penalty", 0)
                scores[0, token] -= request.get("presence_penalty", 0)
            reply.append(int(scores.argmax()))
            logprobs.append(float(logits.log_softmax(-1)[0, reply[-1]]))
        has_ended = reply[-1] in ends
        shown = len(reply) - has_ended
        found[name] = {
            "prompt": prompt,
            "text": file.decode(reply[:shown]),
            "finish_reason": "stop" if has_ended else "length",
            "generated": len(reply),
            "logprobs": logprobs[:shown],
        }
    return found


def allowed_tokens(folder, prompt, temperature, top_p, min_p):
    """The tokens that transformers could draw first."""
    import torch
    import transformers

    tokens = torch.tensor([Tokenizer.from_file(f"{folder}/tokenizer.json").encode(prompt).ids])
    scores = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[:, -1]
    scores = transformers.TemperatureLogitsWarper(temperature)(tokens, scores)
    scores = transformers.TopPLogitsWarper(top_p)(tokens, scores)
    return transformers.MinPLogitsWarper(min_p)(tokens, scores)[0].isfinite().nonzero().flatten().tolist()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
