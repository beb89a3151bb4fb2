"""The `torch.compile` backend: it cuts a graph into pieces for engines, and leaves the rest to PyTorch."""
