"""A transformers model's steps as engines: their export, and the bridge to its own `generate`."""
