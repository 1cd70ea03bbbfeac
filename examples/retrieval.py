"""Answers a question from a few notes: embed to find candidates, rerank to pick one, generate the answer.

serve --config retrieval.toml
python retrieval.py [URL] [QUESTION]
"""

import os
import sys

import cohere
from openai import OpenAI

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NOTES = [
    "The lighthouse on Harrow Point was painted green in 1921.",
    "The ferry to Harrow Point leaves at nine on weekdays.",
    "The keeper of the lighthouse had a cat called Biscuit.",
    "The bakery on Mill Street closes at noon on Saturdays.",
    "The town hall was painted white after the flood.",
    "Tickets for the museum cost four pounds.",
]

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
question = sys.argv[2] if len(sys.argv) > 2 else "What colour is the lighthouse?"
key = os.environ.get("STOKER_API_KEY", "none")
openai, reranker = OpenAI(base_url=f"{url}/v1", api_key=key), cohere.ClientV2(key, base_url=url)

# The vectors have length 1, so their dot product is the cosine.
query, *vectors = [
    each.embedding for each in openai.embeddings.create(model=EMBEDDER, input=[question, *NOTES]).data
]
closeness = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
candidates = [note for _, note in sorted(zip(closeness, NOTES, strict=True), reverse=True)[:3]]

(best,) = reranker.rerank(model=RERANKER, query=question, documents=candidates, top_n=1).results
print("Note:  ", candidates[best.index])

messages = [{"role": "user", "content": f"{candidates[best.index]}\n\n{question}"}]
reply = openai.chat.completions.create(model=WRITER, messages=messages, temperature=0, max_tokens=40)
print("Answer:", reply.choices[0].message.content)
