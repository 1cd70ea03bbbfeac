"""Saves miniatures with a real tokenizer, each with the answers of `tokenizers` and `transformers` used directly.

Run it with the transformers engine's Python: references.py SMOLLM OUT NAME ...
It fills OUT/NAME, unless that was made from the same config and code.
"""

import hashlib
import io
import json
import logging
import random
import shutil
import sys
import warnings
from pathlib import Path

import miniatures
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WORDS = "the a red green small river house walks sees over under and then cat dog one two three".split()
REPLY_TOKENS = 6
LEAST_LEAD = 0.08  # of the best token, in standard deviations of the logits; rounding moves them less
# The converter looks these up by name for some families.
MARKERS = ["<|user|>", "<|observation|>", "[gMASK]", "<|startoftext|>", "<unk>", "<|end_of_text|>"]
PIECES = 400
WITH_FAINT_EMBEDDINGS = ("gpt2",)  # Its reply would hardly depend on the prompt.
WITH_SENTENCEPIECE = """
    ernie4_5 ernie4_5_moe gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text internlm3 jamba
    minicpm3 mistral mixtral nemotron paddleocr_vl_text phi3 phimoe qwen2
""".split()


def save_byte_pairs(smollm, folder):
    """SmolLM2's tokenizer, which the converter knows. Returns the size of the vocabulary."""
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    _save_settings(folder, bos_token="<|im_start|>", eos_token="<|im_end|>", unk_token="<|endoftext|>")
    return tokenizer.get_vocab_size() + 2


def save_pieces(folder):
    """A SentencePiece tokenizer in both of its forms."""
    trained = io.BytesIO()
    generator = random.Random(0)
    text = (" ".join(generator.choices([*WORDS, "user:", "assistant:"], k=20)) for _ in range(50))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text, model_writer=trained, vocab_size=PIECES, model_type="bpe", byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, num_threads=1, minloglevel=2,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    vocabulary = {pieces.id_to_piece(id): id for id in range(PIECES)}
    splits = ((piece[:at], piece[at:]) for piece in list(vocabulary)[259:] for at in range(1, len(piece)))
    merges = [pair for pair in splits if all(part in vocabulary for part in pair)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    _save_settings(folder, bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_prefix_space=False)
    return PIECES


def _save_settings(folder, **settings):
    common = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(common | settings))


def greedy(model, tokenizer, prompt):
    """The reply's tokens, as far as each leads clearly and is plain text."""
    tokens = []
    while len(tokens) < REPLY_TOKENS:
        with torch.no_grad():
            logits = model(
                input_ids=torch.tensor([prompt + tokens]), use_cache=False, logits_to_keep=1
            ).logits
        values, ids = logits[0, -1].topk(2)
        text = tokenizer.decode([int(ids[0])])
        if values[0] - values[1] < LEAST_LEAD * logits[0, -1].std() or not (text.isprintable() and text):
            break
        if "\ufffd" in text or "<" in text:
            break
        tokens.append(int(ids[0]))
    return tokens


def best_case(model, tokenizer, generator, render, end=None):
    """Of some random prompts, the one with the most telling reply."""
    cases = []
    for _ in range(30):
        text = " ".join(generator.choices(WORDS, k=40))
        prompt = tokenizer.encode(render(text), add_special_tokens=False).ids
        tokens = greedy(model, tokenizer, prompt)
        if end not in tokens:
            cases.append((len(set(tokens)), text, prompt, tokens))
            if len(set(tokens)) >= REPLY_TOKENS - 2:
                break
    return max(cases)[1:]


def answers(model, tokenizer):
    """A chat that ends at an end token, and a completion that ends at its limit. Returns that token too."""
    generator = random.Random(0)

    def as_chat(text):
        rendered, _ = transformers.utils.chat_template_utils.render_jinja_template(
            [[{"role": "user", "content": text}]], chat_template=TEMPLATE
        )
        return rendered[0]

    text, prompt, tokens = best_case(model, tokenizer, generator, as_chat)
    end = list(dict.fromkeys(tokens))[-1]
    tokens = tokens[: tokens.index(end) + 1]
    chat = {
        "body": {"messages": [{"role": "user", "content": text}], "max_tokens": 2 * REPLY_TOKENS},
        "prompt": prompt, "tokens": tokens, "text": tokenizer.decode(tokens[:-1]), "finish_reason": "stop",
    }  # fmt: skip
    text, prompt, tokens = best_case(model, tokenizer, generator, str, end)
    completion = {
        "body": {"prompt": text, "max_tokens": len(tokens)},
        "prompt": prompt, "tokens": tokens, "text": tokenizer.decode(tokens), "finish_reason": "length",
    }  # fmt: skip
    return [chat, completion], end


def make(name, smollm, folder):
    base = name.partition("+")[0]
    if base.partition("@")[0] in WITH_SENTENCEPIECE:
        vocabulary = save_pieces(folder)
    else:
        vocabulary = save_byte_pairs(smollm, folder)
    config = miniatures.whole_config(
        miniatures.architectures()[base], miniatures.text_config(name, vocabulary)
    )
    model = miniatures.build(config)
    if vocabulary == PIECES:
        _silence_bytes(model)
    if base in WITH_FAINT_EMBEDDINGS:
        with torch.no_grad():
            model.get_input_embeddings().weight *= 4
    cases, end = answers(model, Tokenizer.from_file(str(folder / "tokenizer.json")))
    miniatures.save(model, config, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, end]}))
    return cases


def _silence_bytes(model):
    """Most of a small vocabulary is single bytes, and a reply of those is no text."""
    with torch.no_grad():
        model.get_output_embeddings().weight[:259] *= 0.25


def main(smollm, out, *names):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()
    code = [Path(file).read_text() for file in (__file__, miniatures.__file__)]
    for name in names:
        made_from = [code, miniatures.text_config(name), transformers.__version__]
        stamp = hashlib.sha256(json.dumps(made_from).encode()).hexdigest()
        record = Path(out, f"{name}.json")
        if record.exists() and json.loads(record.read_text())["stamp"] == stamp:
            continue
        folder = Path(out, name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            result = {"cases": make(name, Path(smollm), folder)}
        except Exception as error:
            result = {"unbuilt": repr(error)[:300]}
        record.write_text(json.dumps({"stamp": stamp, **result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
