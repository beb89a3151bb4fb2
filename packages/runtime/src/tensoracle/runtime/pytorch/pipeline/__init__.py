"""`compile_pipeline`: record the real calls, choose the modules to compile, and stand in for their `forward`."""
