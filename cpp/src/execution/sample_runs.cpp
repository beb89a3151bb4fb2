// Runs an entry's samples as production will: enqueued, then replayed, then replayed at other addresses.
#include "execution/execution.hpp"
#include "signature/true_lengths.hpp"
#include "store/sample_check.hpp"

namespace tensoracle::core {
namespace {

// The calls that give a shape its dedicated context, warm that and capture a graph, and two at new addresses.
constexpr size_t kSteadyCalls = kStreakForContext + 1, kMovedCalls = 2;

void run_each_way(Runner& runner, const tensoracle_signature& signature, CUstream stream,
                  const std::vector<tensoracle_binding>& inputs, const SampleJudge& judge) {
  runner.begin_sample();
  const Layout layout = runner.prepare(inputs.data(), stream);
  std::vector<tensoracle_binding> on_host = layout.tensors;
  std::copy(inputs.begin(), inputs.end(), on_host.begin());
  std::vector<std::vector<char>> results(on_host.size());
  cuda::Buffer memory(cuda::Buffer::Place::device);
  char* const base = memory.reserve(layout.staging_size + kMovedCalls * kTensorAlignment);
  const auto copy = [&](void* destination, const void* source, size_t size) {
    if (!size) return;
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(destination), cuda::address(source), size, stream);
    TENSORACLE_CUDA(cuStreamSynchronize, stream);
  };

  for (size_t call = 0; call < kSteadyCalls + kMovedCalls; ++call) {
    const size_t shift = call < kSteadyCalls ? 0 : (call + 1 - kSteadyCalls) * kTensorAlignment;
    // A launch that writes nothing must not pass on the answers of the one before it.
    TENSORACLE_CUDA(cuMemsetD8Async, cuda::address(base + shift), 0xff, layout.staging_size, stream);
    std::vector<tensoracle_binding> on_device = on_host;
    for (size_t index = 0; index < on_device.size(); ++index) {
      if (signature.tensors[index].shape_tensor) continue;
      on_device[index].data = base + shift + layout.offsets[index];
      on_device[index].on_host = 0;
      if (index < inputs.size()) copy(on_device[index].data, inputs[index].data, layout.sizes[index]);
    }
    const bool replayed = runner.launch(on_device.data(), stream);
    for (size_t index = inputs.size(); index < on_host.size(); ++index) {
      results[index].resize(layout.sizes[index]);
      copy(results[index].data(), on_device[index].data, layout.sizes[index]);
      on_host[index].data = results[index].data();
      on_host[index].on_host = 1;
    }
    TENSORACLE_CUDA(cuStreamSynchronize, stream);
    std::vector<tensoracle_binding> trimmed = on_host;
    trim_to_lengths(signature, trimmed);
    if (!judge(trimmed, replayed)) return;
  }
}

}  // namespace

void check_samples(const tensoracle_entry& entry, Execution& execution) {
  const Execution::Turn turn(execution);
  const auto choose = [&](Sample stored) {
    if (!has_live_weights(entry)) return stored;
    return turn->contexts.engine->shape_checks.answer_again(*execution.signature, stored);
  };
  check_samples(entry, *execution.signature, turn->contexts.engine->device, choose,
                [&](const std::vector<tensoracle_binding>& inputs, const SampleJudge& judge) {
                  run_each_way(turn->runner, *execution.signature, execution.stream(), inputs, judge);
                });
}

}  // namespace tensoracle::core
