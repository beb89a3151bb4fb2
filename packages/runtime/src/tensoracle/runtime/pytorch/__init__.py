"""What makes engines stand in for PyTorch modules. Only `compiling` can be imported without torch."""
