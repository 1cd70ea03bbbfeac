"""Runs where sentence-transformers is installed: its answers, and tiny models as it saves them."""

import json
import sys
import tempfile
import time

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

WIDTH = 32
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
PROMPTS = {"query": "Find the passage that answers this: ", "document": ""}


def answer(cases):
    return {name: _answer(**case) for name, case in cases.items()}


def _answer(model, texts, query=None, **options):
    loading = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    if query is not None:
        return CrossEncoder(model, **loading).predict([(query, text) for text in texts], **options).tolist()
    return SentenceTransformer(model, **loading).encode(texts, **options).tolist()


def make(function, folder):
    torch.manual_seed(0)
    globals()[function](folder)


def time_on_request(folder):
    """For a benchmark: encodes the texts in each line of the input, and prints the seconds."""
    model = SentenceTransformer(folder, device="cpu")
    for line in sys.stdin:
        texts, started = json.loads(line), time.monotonic()
        model.encode(texts)
        print(time.monotonic() - started, flush=True)


def _transformer(model_class, config_class, tokenizer, **sizes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.chat_template, tokenizer.padding_side = None, "right"
    special = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    with tempfile.TemporaryDirectory() as folder:
        model_class(config_class(vocab_size=len(tokenizer), **special, **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return Transformer(folder, max_seq_length=128)


def first_token_with_dense(folder):
    """Large weights, so that the first token depends on the others."""
    encoder = _transformer(
        transformers.BertModel,
        transformers.BertConfig,
        "sentence-transformers/all-MiniLM-L6-v2",
        initializer_range=0.3,
        **SIZES,
    )
    layers = [Dense(WIDTH, 24), Dense(24, 16, bias=False, activation_function=torch.nn.Identity())]
    SentenceTransformer(modules=[encoder, Pooling(WIDTH, "cls"), *layers]).save(
        folder, create_model_card=False
    )


def last_token_decoder(folder):
    decoder = _transformer(
        transformers.Qwen3Model,
        transformers.Qwen3Config,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        initializer_range=0.3,
        num_key_value_heads=2,
        head_dim=8,
        **SIZES,
    )
    modules = [decoder, Pooling(WIDTH, "lasttoken"), Normalize()]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="query")
    model.save(folder, create_model_card=False)


def every_mode_without_the_prompt(folder):
    sizes = {"d_model": WIDTH, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4}
    encoder = _transformer(
        transformers.T5EncoderModel, transformers.T5Config, "google/flan-t5-small", **sizes
    )
    modules = [encoder, Pooling(WIDTH, Pooling.POOLING_MODES, include_prompt=False)]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="query")
    model.save(folder, create_model_card=False)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
