"""Runs in the transformers engine's environment: what `tokenizers` and `transformers` answer, without Stoker."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor, LogitsProcessorList

RENAMED = {
    "<|im_end|>": "<|turn_done|>",  # No engine knows this name.
    "<repo_name>": "<fim_prefix>",
    "<reponame>": "<fim_suffix>",
    "<filename>": "<fim_middle>",
}
START_OF_TURN = 1
END_TOKENS = [0, START_OF_TURN, 2]
# Engines that compute in 16 bits may choose the other of two tokens that are closer than this.
LEAST_MARGIN = 0.25


def make_awkward_copy(source, out, adds_first_token):
    """A SmolLM2 with one end token in config.json, one in generation_config.json and one only in its template."""
    out = Path(out)
    out.mkdir()
    for path in Path(source).iterdir():
        if path.suffix == ".safetensors":
            (out / path.name).symlink_to(path.resolve())
        elif path.suffix in (".json", ".jinja", ".txt"):
            text = path.read_text()
            for old, new in RENAMED.items():
                text = text.replace(old, new)
            (out / path.name).write_text(text)
    end_of_text = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    _update(out / "config.json", bos_token_id=0, eos_token_id=0, pad_token_id=0)
    _update(out / "tokenizer_config.json", **end_of_text)
    (out / "special_tokens_map.json").write_text(json.dumps(end_of_text))
    (out / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, START_OF_TURN], "top_k": 3}))
    if adds_first_token:
        tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
        )
        tokenizer.save(str(out / "tokenizer.json"))


def _update(path, **values):
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


class OpenAiPenalties(LogitsProcessor):
    def __init__(self, body, prompt_length):
        self.body = body
        self.prompt_length = prompt_length

    def __call__(self, tokens, scores):
        counts = tokens[0, self.prompt_length :].bincount(minlength=scores.shape[-1])
        scores = scores - counts * self.body.get("frequency_penalty", 0)
        return scores - (counts > 0) * self.body.get("presence_penalty", 0)


def answers(folder, bodies):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    templated = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {
        name: _answer(model, tokenizer, _prompt(tokenizer, templated, body), body)
        for name, body in bodies.items()
    }


def _prompt(tokenizer, templated, body):
    if "messages" in body:
        continues = body.get("continue_final_message", False)
        ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
        text = templated.apply_chat_template(body["messages"], tokenize=False, **ending)
        return tokenizer.encode(text, add_special_tokens=False).ids
    prompt = body["prompt"]
    if "suffix" in body:
        prompt = f"<fim_prefix>{prompt}<fim_suffix>{body['suffix']}<fim_middle>"
    if isinstance(prompt, list):
        return prompt
    return tokenizer.encode(prompt, add_special_tokens=body.get("add_special_tokens", True)).ids


def _answer(model, tokenizer, prompt, body):
    """The greedy reply, as far as each token is clearly the best."""
    ends = [] if body.get("ignore_eos") else [*END_TOKENS, *body.get("stop_token_ids", ())]
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=body["max_tokens"],
        do_sample=False,
        eos_token_id=ends or -1,
        repetition_penalty=body.get("repetition_penalty", 1.0),
        sequence_bias=[[[int(id)], float(bias)] for id, bias in body.get("logit_bias", {}).items()] or None,
        logits_processor=LogitsProcessorList([OpenAiPenalties(body, len(prompt))]),
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
    )
    tokens = []
    logprobs = []
    for token, scores, logits in zip(
        output.sequences[0, len(prompt) :].tolist(), output.scores, output.logits, strict=True
    ):
        best, second = scores[0].topk(2).values.tolist()
        if best - second < LEAST_MARGIN:
            break
        tokens.append(token)
        logprobs.append(logits[0].log_softmax(-1)[token].item())
    has_ended = bool(tokens) and tokens[-1] in ends
    return {
        "prompt": prompt,
        "tokens": tokens,
        "logprobs": logprobs[: len(tokens) - has_ended],
        "text": tokenizer.decode(tokens[: len(tokens) - has_ended]),
        "finish_reason": "stop" if has_ended else "length",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)  # Beside other tests, more would spin against each other.
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
