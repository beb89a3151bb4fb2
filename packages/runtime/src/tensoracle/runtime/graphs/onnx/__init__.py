"""An ONNX model as a graph. A hit imports no ONNX library."""
