"""Embeddings and rerank scores, the same from every engine."""
