"""From a PyTorch module to an ONNX model. Only these files import torch."""
