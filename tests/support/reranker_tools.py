"""Tiny rerankers that are language models, and their scores by each model card's own method."""

import json
import shutil
import sys

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.12}
PAIR_TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}Relevant?"


def make(kind, folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    family = {"mxbai": "Qwen2", "bge": "Gemma"}.get(kind, "Qwen3")
    if kind == "bge":
        tokenizer.add_special_tokens({"bos_token": "<bos>"})
    own = {} if kind == "mxbai" else {"head_dim": 32}
    config = getattr(transformers, f"{family}Config")(
        **SIZES, **own, vocab_size=len(tokenizer), tie_word_embeddings=kind != "mxbai", pad_token_id=2
    )
    config.num_labels = 1
    head = "SequenceClassification" if kind == "classifier" else "CausalLM"
    getattr(transformers, f"{family}For{head}")(config).save_pretrained(folder)
    if kind == "cross-encoder":
        tokenizer.chat_template = PAIR_TEMPLATE
    tokenizer.save_pretrained(folder)
    if kind == "cross-encoder":
        from sentence_transformers import CrossEncoder

        model = CrossEncoder(folder, prompts={"web": "Find the answer."}, default_prompt_name="web")
        model.save(folder + "-saved", create_model_card=False)
        shutil.rmtree(folder)
        shutil.move(folder + "-saved", folder)


def _qwen3(query, document, instruction):
    instruction = instruction or "Given a web search query, retrieve relevant passages that answer the query"
    rule = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
    return [
        f'<|im_start|>system\n{rule} Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
        f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ]


def _mxbai(query, document, instruction):
    return [
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant.<|im_end|>\n<|im_start|>user\n",
        (f"instruction: {instruction}\n" if instruction else "") + f"query: {query}",
        *("\n", f"document: {document}", "\n"),
        "You are a search relevance expert who evaluates how well documents match search queries. For each query-document pair, carefully analyze the semantic relationship between them, then provide your binary relevance judgment (0 for not relevant, 1 for relevant).\nRelevance:",
        "<|im_end|>\n<|im_start|>assistant\n",
    ]


def _bge(query, document, instruction):
    usual = "Given a query A and a passage B, determine whether the passage contains an answer to the query by providing a prediction of either 'Yes' or 'No'."
    return ["<bos>", f"A: {query}", "\n", f"B: {document}", "\n", instruction or usual]


def score(kind, folder, query, documents, instructions):
    """For each instruction, the scores from 0 to 1."""
    if kind == "cross-encoder":
        from sentence_transformers import CrossEncoder

        pairs = [(query, document) for document in documents]
        return [CrossEncoder(folder).predict(pairs, prompt=each).tolist() for each in instructions]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    head = "SequenceClassification" if kind == "classifier" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    token = tokenizer.convert_tokens_to_ids

    def one(document, instruction):
        pieces = {"mxbai": _mxbai, "bge": _bge}.get(kind, _qwen3)(query, document, instruction)
        ids = [id for piece in pieces for id in tokenizer.encode(piece, add_special_tokens=False)]
        logits = model(torch.tensor([ids])).logits[0, -1]
        if kind == "qwen3":
            return logits[[token("no"), token("yes")]].softmax(0)[1].item()
        if kind == "mxbai":
            logits = logits[token("1")] - logits[token("0")]
        return (logits[token("Yes")] if kind == "bge" else logits).sigmoid().item()

    return [[one(document, instruction) for document in documents] for instruction in instructions]


def dequantize(tree, file, kind):
    """The values of a file of blocks, by llama.cpp's own library."""
    sys.path.insert(0, f"{tree}/gguf-py")
    import gguf
    import numpy

    return gguf.dequantize(numpy.fromfile(file, numpy.uint8), gguf.GGMLQuantizationType(kind)).tolist()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
