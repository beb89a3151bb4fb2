site_name: tensoracle
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - A first engine: index.md
  - PyTorch modules: pytorch.md
  - ONNX: onnx.md
  - What makes a hit: identity.md
  - Execution and CUDA graphs: execution.md
  - Buckets and warming up: buckets.md
  - Serving: serving.md
  - Precision: precision.md
  - Checking against the source: verify.md
  - The wrong layer and the slow layer: debugging.md
  - C++: cpp.md
  - Caches:
      - Operating a cache: cache.md
      - Shipping engines: shipping.md
  - Kernels:
      - Plugins: plugins.md
      - Compiling cubins: producer.md
      - Verifying and launching cubins: bundle.md
  - Tools:
      - Comparing outputs: compare.md
      - Converting checkpoints: convert.md
  - Reference:
      - Python API: python-api.md
      - C API: c-api.md
      - Commands: commands.md
      - Formats and limits: formats.md
      - Benchmarks: benchmarks.md
      - What has been run: support.md
      - Architecture: architecture.md
