"""A SentenceTransformer that runs on a cached fp16 engine. Usage: encode.py [MODEL]"""

import sys

from sentence_transformers import SentenceTransformer

from tensoracle import compile_pipeline

model = SentenceTransformer(sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2")
compiled = compile_pipeline(model, lambda model: model.encode("A first sentence."), dtype="float16")

vectors = model.encode(["A cat sits on the mat.", "A kitten lies on a rug.", "Interest rates rose again."])
print([f"{similarity:.2f}" for similarity in vectors @ vectors[0]])
print(compiled)
