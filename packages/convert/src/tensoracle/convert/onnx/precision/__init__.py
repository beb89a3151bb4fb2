"""Passes that make a model compute in 16 bits where that is safe."""
