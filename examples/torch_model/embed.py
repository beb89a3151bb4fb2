"""Sentence embeddings from a Hugging Face model, as a cached fp16 engine. Usage: embed.py [MODEL]"""

import sys

from transformers import AutoModel, AutoTokenizer

from tensoracle import compile_module

name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
texts = ["A cat sits on the mat.", "A kitten lies on a rug.", "Interest rates rose again."]
batch = tokenizer(texts, padding=True, return_tensors="pt")

sizes = {"batch": (1, 8, 32), "length": (1, 64, 256)}
fast = compile_module(model, batch, axes={"*": ["batch", "length"]}, dims=sizes, dtype="float16")

vectors = (fast(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
vectors /= vectors.norm(dim=1, keepdim=True)
print(fast.engine.entry.reason, [f"{similarity:.2f}" for similarity in vectors @ vectors[0]])
