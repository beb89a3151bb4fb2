"""The token loop of a language or speech model, with no torch."""
