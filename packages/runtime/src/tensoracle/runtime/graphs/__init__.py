"""The kinds of graph that an engine is made from: a function, an ONNX model and a PyTorch module."""
