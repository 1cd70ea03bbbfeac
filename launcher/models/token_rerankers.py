"""Rerankers that are language models: they read a prompt, and score by the logits of a yes and a no token."""

import re
from dataclasses import dataclass, replace

from launcher.config import Task
from launcher.models.pooling import Pooling, TokenScoring

# The logits of these model types are the last hidden state times the output layer, with no scale or bias.
PLAIN_OUTPUT = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3moe", "gemma")


@dataclass(frozen=True)
class _Family:
    names: str  # a pattern
    model_type: str
    scoring: TokenScoring


# Each prompt is as its model card builds it, with the same cuts between the pieces.
FAMILIES = (
    _Family(
        r"qwen3.?reranker",
        "qwen3",
        TokenScoring(
            "Qwen3-Reranker",
            (
                "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
                'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
                "<|im_start|>user\n",
                "<Instruct>: {{ instruction }}\n<Query>: {{ query }}\n<Document>: {{ document }}",
                "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
            ),
            yes="yes",
            no="no",
            instruction="Given a web search query, retrieve relevant passages that answer the query",
        ),
    ),
    _Family(
        r"mxbai.?rerank.*v2",
        "qwen2",
        TokenScoring(
            "mxbai-rerank-v2",
            (
                "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant."
                "<|im_end|>\n<|im_start|>user\n",
                "{{ 'instruction: ' ~ instruction ~ '\n' if instruction }}query: {{ query }}",
                "\n",
                "document: {{ document }}",
                "\n",
                "You are a search relevance expert who evaluates how well documents match search queries. "
                "For each query-document pair, carefully analyze the semantic relationship between them, "
                "then provide your binary relevance judgment (0 for not relevant, 1 for relevant).\n"
                "Relevance:",
                "<|im_end|>\n<|im_start|>assistant\n",
            ),
            yes="1",
            no="0",
        ),
    ),
    _Family(
        r"bge.?reranker.?v2.?gemma",
        "gemma",
        TokenScoring(
            "bge-reranker-v2-gemma",
            ("<bos>", "A: {{ query }}", "\n", "B: {{ document }}", "\n", "{{ instruction }}"),
            yes="Yes",
            instruction="Given a query A and a passage B, determine whether the passage contains an answer "
            "to the query by providing a prediction of either 'Yes' or 'No'.",
        ),
    ),
)


def find_scoring(name: str, model_type: str, asked: Task | None) -> TokenScoring | None:
    """How a language model reranks. Its files look like a chat model's, so only its name or --task tells."""
    family = next((family for family in FAMILIES if family.model_type == model_type), None)
    if family is None or asked not in (None, "rerank"):
        return None
    if re.search(family.names, name, re.IGNORECASE):
        return family.scoring
    return replace(family.scoring, is_assumed=True) if asked else None


def as_pooling(scoring: TokenScoring, hidden: int, activation: str = "Sigmoid") -> Pooling:
    """An engine only embeds the prompt. The gateway multiplies that by two rows of the output layer."""
    return Pooling(("lasttoken",), dimensions=hidden, activation=activation, scoring=scoring)
