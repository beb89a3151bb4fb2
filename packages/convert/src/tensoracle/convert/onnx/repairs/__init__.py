"""Passes that make a model build, or answer rightly. They run for every dtype."""
