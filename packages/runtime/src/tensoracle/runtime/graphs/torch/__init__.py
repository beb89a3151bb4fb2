"""A PyTorch module as a graph. Only `graph` and `axes` can be imported without torch."""
