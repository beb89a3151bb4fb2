site_name: tensoracle
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - A model in:
      - A first engine: index.md
      - PyTorch modules: pytorch.md
      - How PyTorch code is translated: translation.md
      - Pipelines and torch.compile: pipelines.md
      - Text and speech: generation.md
      - ONNX: onnx.md
      - C++: cpp.md
      - Converting checkpoints: convert.md
  - Make it fast:
      - Precision: precision.md
      - Buckets, warming up and state: buckets.md
      - Execution and CUDA graphs: execution.md
  - Check it:
      - Checking against the source: verify.md
      - The wrong layer and the slow layer: debugging.md
      - Comparing outputs: compare.md
  - Serve it: serving.md
  - Ship it:
      - What makes a hit: identity.md
      - Shipping engines: shipping.md
      - Operating a cache: cache.md
  - Your own kernels:
      - Plugins: plugins.md
      - Your own kernels: kernels.md
      - Fused attention and depthwise convolution: fused-kernels.md
      - Compiling cubins: producer.md
      - Verifying and launching cubins: bundle.md
  - Reference:
      - Python API: python-api.md
      - C API: c-api.md
      - Commands: commands.md
      - Formats and limits: formats.md
      - Benchmarks: benchmarks.md
      - What has been run: support.md
      - Architecture: architecture.md
