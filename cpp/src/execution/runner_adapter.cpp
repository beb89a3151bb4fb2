// tensoracle_runner: an execution whose backend is the caller's context callbacks.
#include "abi/structs.hpp"
#include "execution/execution.hpp"

using namespace tensoracle::core;

struct tensoracle_runner : ExecutionHandle {
  void* workspace = nullptr;
};

namespace {

// The runner's callbacks create a context and attach it in one step, so the first step only takes notes.
struct LentContext {
  bool specialized;
  void* handle = nullptr;
};

struct Lender {
  tensoracle_context_callbacks callbacks;
  size_t tensor_count;
};

const Lender& lender_of(void* user) { return *static_cast<const Lender*>(user); }
LentContext& lent(void* context) { return *static_cast<LentContext*>(context); }

// The callback steps through the array by the size of a binding that it was compiled with. So it is always
// given the first version's.
int set_lent_shapes(void* user, void* context, tensoracle_binding* const* tensors) {
  const Lender& lender = lender_of(user);
  constexpr size_t kSize = kFirstSize<tensoracle_binding>, kWords = kSize / sizeof(uint64_t);
  std::vector<uint64_t> array;
  if (guard(nullptr, [&] { array.resize(lender.tensor_count * kWords); }) != TENSORACLE_OK) return 1;
  for (size_t index = 0; index < lender.tensor_count; ++index) {
    std::memcpy(&array[index * kWords], tensors[index], kSize);
    array[index * kWords] = kSize;
  }
  const int result = lender.callbacks.set_shapes(lender.callbacks.user, lent(context).handle,
                                                 reinterpret_cast<tensoracle_binding*>(array.data()));
  for (size_t index = 0; index < lender.tensor_count; ++index) {
    std::memcpy(tensors[index], &array[index * kWords], kSize);
    tensors[index]->struct_size = sizeof(tensoracle_binding);
  }
  return result;
}

tensoracle_backend backend_of(std::unique_ptr<Lender> lender) {
  tensoracle_backend table{};
  table.struct_size = sizeof table;
  table.user = lender.release();
  table.release = [](void* user) { delete static_cast<Lender*>(user); };
  table.create_context = [](void*, tensoracle_strategy strategy, void** context) -> int {
    *context = new (std::nothrow) LentContext{strategy == TENSORACLE_STRATEGY_EAGER};
    return *context == nullptr;
  };
  table.attach = [](void* user, void* context, int32_t profile, void* activations, void* stream) {
    const tensoracle_context_callbacks& callbacks = lender_of(user).callbacks;
    return callbacks.create(callbacks.user, profile, lent(context).specialized, activations, stream,
                            &lent(context).handle);
  };
  table.destroy_context = [](void* user, void* context) {
    const tensoracle_context_callbacks& callbacks = lender_of(user).callbacks;
    if (lent(context).handle) callbacks.destroy(callbacks.user, lent(context).handle);
    delete &lent(context);
  };
  table.set_shapes = set_lent_shapes;
  table.enqueue = [](void* user, void* context, void* const* addresses, void* stream,
                     int32_t capturing) -> int {
    const tensoracle_context_callbacks& callbacks = lender_of(user).callbacks;
    if (callbacks.enqueue(callbacks.user, lent(context).handle, addresses, stream, capturing) == 0) return 0;
    return capturing ? TENSORACLE_NOT_CAPTURABLE : 1;
  };
  return table;
}

Execution& execution_in(const tensoracle_runner* runner) { return *required(runner, "runner")->execution; }

}  // namespace

tensoracle_status tensoracle_runner_create(const tensoracle_signature* signature,
                                           const tensoracle_runner_options* options,
                                           const tensoracle_context_callbacks* callbacks,
                                           tensoracle_runner** runner, tensoracle_error** error) {
  return guard(error, [&] {
    required(runner, "runner");
    const tensoracle_context_callbacks lending = read_struct(callbacks, "callbacks");
    if (!lending.create || !lending.destroy || !lending.set_shapes || !lending.enqueue)
      fail(TENSORACLE_INVALID_ARGUMENT, "a context callback is NULL");
    const tensoracle_runner_options wanted = read_struct(options, "options");
    const auto tensors = std::make_shared<const tensoracle_signature>(*required(signature, "signature"));
    const int device = cuda::resolve_device(wanted.device);
    const CUcontext context = cuda::primary_context(device);
    const cuda::ContextScope scope(context);
    auto calls = std::make_unique<BackendCalls>(
        backend_of(std::make_unique<Lender>(Lender{lending, tensors->tensors.size()})));
    const ContextPolicy policy{TENSORACLE_STRATEGY_NONE,
                               wanted.specializes ? TENSORACLE_STRATEGY_EAGER : TENSORACLE_STRATEGY_NONE,
                               TENSORACLE_STRATEGY_NONE, wanted.max_shape_changes};
    ContextPool contexts(make_on_device<LoadedEngine>(context, std::move(calls), device), tensors,
                         Activations(device, wanted.workspace_size), policy);
    auto made = std::make_unique<tensoracle_runner>();
    made->workspace = contexts.activations.memory->data();
    made->execution = std::make_shared<Execution>(std::move(contexts), wanted.cuda_graphs, true);
    *runner = made.release();
  });
}

void tensoracle_runner_destroy(tensoracle_runner* runner) { delete runner; }

void* tensoracle_runner_workspace(const tensoracle_runner* runner) {
  return runner ? runner->workspace : nullptr;
}
void* tensoracle_runner_stream(const tensoracle_runner* runner) {
  return runner ? runner->execution->stream() : nullptr;
}

tensoracle_status tensoracle_runner_prepare(tensoracle_runner* runner, tensoracle_binding* bindings,
                                            size_t count, void* stream, tensoracle_error** error) {
  return guard(error, [&] { execution_in(runner).prepare(bindings, count, stream); });
}

tensoracle_status tensoracle_runner_launch(tensoracle_runner* runner, const tensoracle_binding* bindings,
                                           size_t count, void* stream, tensoracle_error** error) {
  return guard(error, [&] { execution_in(runner).launch(bindings, count, stream); });
}

tensoracle_status tensoracle_runner_statistics(const tensoracle_runner* runner,
                                               tensoracle_document** statistics, tensoracle_error** error) {
  return guard(error, [&] {
    required(statistics, "statistics");
    *statistics = make_document(Execution::Turn(execution_in(runner))->runner.statistics());
  });
}

tensoracle_status tensoracle_entry_check_samples(const tensoracle_entry* entry, tensoracle_runner* runner,
                                                 tensoracle_error** error) {
  return guard(error, [&] { check_samples(*required(entry, "entry"), execution_in(runner)); });
}
