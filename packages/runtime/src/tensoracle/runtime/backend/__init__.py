"""The only code that touches TensorRT, through NVIDIA's bindings. The rules are all in the core."""
