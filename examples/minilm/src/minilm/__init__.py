"""Sentence embeddings with all-MiniLM-L6-v2."""

from minilm.model import DEFAULT_MODEL, Embedder, Model, ModelError

__all__ = ["DEFAULT_MODEL", "Embedder", "Model", "ModelError"]
