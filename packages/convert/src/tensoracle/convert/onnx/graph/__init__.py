"""Reading, searching and editing an ONNX graph. The passes are built from these; nothing here is a pass."""
