#include "cuda/device.hpp"
#include "execution/runner.hpp"

using namespace tensoracle::core;

namespace {

void check_count(const tensoracle_runner* runner, const tensoracle_binding* bindings, size_t count) {
  required(bindings, "bindings");
  if (const size_t expected = required(runner, "runner")->signature.tensors.size(); count != expected) {
    fail(TENSORACLE_INVALID_ARGUMENT, count, " bindings were given; this engine has ", expected, " tensors");
  }
}

}  // namespace

tensoracle_status tensoracle_runner_create(const tensoracle_signature* signature,
                                           const tensoracle_runner_options* options,
                                           const tensoracle_context_callbacks* callbacks,
                                           tensoracle_runner** runner, tensoracle_error** error) {
  return guard(error, [&] {
    required(runner, "runner");
    if (!sized(callbacks, "callbacks").create || !callbacks->destroy || !callbacks->set_shapes ||
        !callbacks->enqueue) {
      fail(TENSORACLE_INVALID_ARGUMENT, "a context callback is NULL");
    }
    tensoracle_runner_options resolved = sized(options, "options");
    resolved.device = cuda::resolve_device(resolved.device);
    const cuda::ContextScope scope(cuda::primary_context(resolved.device));
    *runner = new tensoracle_runner(*required(signature, "signature"), resolved, *callbacks);
  });
}

void tensoracle_runner_destroy(tensoracle_runner* runner) {
  if (!runner) return;
  guard(nullptr, [&] {
    const cuda::ContextScope scope(runner->cuda_context);
    delete runner;
  });
}

void* tensoracle_runner_workspace(const tensoracle_runner* runner) {
  return runner ? runner->workspace() : nullptr;
}
void* tensoracle_runner_stream(const tensoracle_runner* runner) {
  return runner ? runner->stream() : nullptr;
}

tensoracle_status tensoracle_runner_prepare(tensoracle_runner* runner, tensoracle_binding* bindings,
                                            size_t count, void* stream, tensoracle_error** error) {
  return guard(error, [&] {
    check_count(runner, bindings, count);
    const cuda::ContextScope scope(runner->cuda_context);
    runner->prepare(bindings, static_cast<CUstream>(stream));
  });
}

tensoracle_status tensoracle_runner_launch(tensoracle_runner* runner, const tensoracle_binding* bindings,
                                           size_t count, void* stream, tensoracle_error** error) {
  return guard(error, [&] {
    check_count(runner, bindings, count);
    const cuda::ContextScope scope(runner->cuda_context);
    runner->launch(bindings, static_cast<CUstream>(stream));
  });
}

tensoracle_status tensoracle_runner_statistics(const tensoracle_runner* runner,
                                               tensoracle_document** statistics, tensoracle_error** error) {
  return guard(error, [&] {
    required(statistics, "statistics");
    *statistics = make_document(required(runner, "runner")->statistics());
  });
}
