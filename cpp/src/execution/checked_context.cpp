#include "execution/checked_context.hpp"

#include "execution/graphs/capture_lock.hpp"
#include "signature/true_lengths.hpp"

namespace tensoracle::core {
namespace {

// Freeing waits for the device, which would break another thread's capture.
struct ScratchMemory {
  ~ScratchMemory() {
    TENSORACLE_CUDA_FUNCTION(cuStreamSynchronize)(stream);
    const CaptureLock no_capture;
    buffer.reset();
  }
  CUstream stream;
  std::unique_ptr<cuda::Buffer> buffer = std::make_unique<cuda::Buffer>(cuda::Buffer::Place::device);
};

// With TensorRT-RTX 1.6, a graph of Encodec's decoder is right in its first replay, and wrong in later ones.
constexpr int kCheckedReplays = 2;

// Null for an engine that is never replayed.
cuda::GraphExec graph_of(Context& context, const Addresses& addresses) {
  const cuda::Stream stream = cuda::make_stream();
  const std::optional<Capture> capture = context.capture(addresses, stream.get());
  return capture && capture->self_contained() ? capture->instantiate() : nullptr;
}

// A backend that compiles no kernels has one kind, which the entry's samples run too.
bool is_specialized(const ContextPool& pool, tensoracle_strategy strategy) {
  return strategy == TENSORACLE_STRATEGY_EAGER || !pool.engine->backend->compiles_kernels();
}

}  // namespace

HostRun run_from_host(ContextPool& pool, Context& context, const Layout& layout,
                      const std::vector<tensoracle_binding>& inputs, bool replayed) {
  const tensoracle_signature& signature = *pool.signature;
  // The layout's own offsets leave state out.
  std::vector<size_t> offsets;
  size_t total = 0;
  for (const size_t size : layout.sizes) {
    offsets.push_back(total);
    total += (size / kTensorAlignment + 1) * kTensorAlignment;
  }
  pool.order().wait_on_host();
  const CUstream stream = pool.order().own();
  const ScratchMemory memory{stream};
  char* const base = memory.buffer->reserve(total);
  Addresses addresses;
  for (const size_t home : signature.homes) addresses.push_back(base + offsets[home]);
  const auto copy = [&](void* destination, const void* source, size_t size) {
    if (size) TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(destination), cuda::address(source), size, stream);
    TENSORACLE_CUDA(cuStreamSynchronize, stream);
  };

  HostRun run{layout.tensors, std::vector<std::vector<char>>(layout.tensors.size())};
  const auto copy_inputs = [&] {
    // A kernel that writes nothing must not pass on what the memory held.
    TENSORACLE_CUDA(cuMemsetD8Async, cuda::address(base), 0xff, total, stream);
    for (size_t index = 0; index < inputs.size(); ++index)
      copy(addresses[index], inputs[index].data, layout.sizes[index]);
  };
  copy_inputs();
  context.enqueue(addresses, stream);
  const cuda::GraphExec graph = replayed ? graph_of(context, addresses) : nullptr;
  for (int replay = 0; graph && replay < kCheckedReplays; ++replay) {
    copy_inputs();
    TENSORACLE_CUDA(cuGraphLaunch, graph.get(), stream);
  }
  for (size_t index = inputs.size(); index < run.tensors.size(); ++index) {
    run.memory[index].resize(layout.sizes[index]);
    run.tensors[index].data = run.memory[index].data();
    run.tensors[index].on_host = 1;
    copy(run.tensors[index].data, addresses[index], layout.sizes[index]);
  }
  trim_to_lengths(signature, run.tensors);
  return run;
}

void check_context(ContextPool& pool, Context& context, const Layout& layout) {
  const bool specialized = is_specialized(pool, context.strategy);
  const auto run = [&](const std::vector<tensoracle_binding>& inputs) {
    return run_from_host(pool, context, layout, inputs, specialized);
  };
  pool.engine->shape_checks.require(*pool.signature, layout.extents, specialized, run);
}

void check_raw_shapes(ContextPool& pool, const std::vector<Shape>& extents, int profile) {
  for (const tensoracle_strategy strategy : {pool.policy.general, pool.policy.recurring}) {
    const auto run = [&](const std::vector<tensoracle_binding>& inputs) {
      ContextPool apart(pool.engine, pool.signature, {pool.engine->device, pool.engine->activation_bytes},
                        pool.policy);
      const std::unique_ptr<Context> context = apart.take(strategy, profile);
      const Layout layout(*pool.signature, extents, profile, context->set_shapes(extents));
      return run_from_host(apart, *context, layout, inputs, is_specialized(pool, strategy));
    };
    pool.engine->shape_checks.require(*pool.signature, extents, is_specialized(pool, strategy), run);
  }
}

}  // namespace tensoracle::core
