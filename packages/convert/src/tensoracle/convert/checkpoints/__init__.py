"""From a PyTorch checkpoint to a safetensors file, without torch and without running its code."""
