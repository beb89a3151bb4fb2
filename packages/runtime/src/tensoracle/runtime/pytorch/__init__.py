"""What makes an engine stand in for a PyTorch module. Only `compiled_module` can be imported without torch."""
