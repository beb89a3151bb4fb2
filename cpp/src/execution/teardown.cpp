#include "execution/teardown.hpp"

#include <list>
#include <utility>

#include "abi/log.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::core {
namespace {

struct Teardown {
  CUcontext context;
  std::function<void()> task;
};

// Plain values, since a static engine is destroyed after the thread's own objects.
thread_local int call_depth = 0;
thread_local std::list<Teardown>* put_off = nullptr;

void run_teardown(const Teardown& teardown) noexcept {
  if (cuda::forked()) return;
  try {
    const cuda::ContextScope scope(teardown.context);
    teardown.task();
  } catch (const Error& failure) {
    // At exit the driver may be gone already, and the backend reports its own failures.
    if (failure.status != TENSORACLE_CUDA_ERROR && failure.status != TENSORACLE_CALLBACK_FAILED)
      tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
  } catch (const std::exception& failure) {
    tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
  }
}

}  // namespace

CallScope::CallScope() { ++call_depth; }

CallScope::~CallScope() {
  if (call_depth == 1 && put_off) {
    // A teardown may add more, such as that of an engine whose last execution it was.
    for (; !put_off->empty(); put_off->pop_front()) {
      run_teardown(put_off->front());
      put_off->front().task = nullptr;
    }
    delete std::exchange(put_off, nullptr);
  }
  --call_depth;
}

void tear_down(CUcontext context, std::function<void()> task) noexcept {
  const CallScope scope;
  // With no memory left, it is not done.
  guard(nullptr, [&] {
    if (!put_off) put_off = new std::list<Teardown>;
    put_off->push_back({context, std::move(task)});
  });
}

}  // namespace tensoracle::core

void tensoracle_backend_call(void (*work)(void*), void* user) {
  const tensoracle::core::CallScope scope;
  if (work) work(user);
}
