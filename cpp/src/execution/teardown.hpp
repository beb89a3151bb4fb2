// When, and with which CUDA context current, the things of an execution are destroyed.
//
// A backend's callbacks may run foreign code: Python collects garbage and handles signals inside them. That
// code can close an execution while this thread holds a lock, captures a stream or is inside TensorRT. So a
// teardown that is asked for during a call of the library waits for the end of that call.
#pragma once

#include <functional>
#include <memory>

#include "cuda/device.hpp"

namespace tensoracle::core {

// Marks this thread as inside a call. The outermost one runs the teardowns that were put off.
class CallScope {
 public:
  CallScope();
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
};

// Runs `task` with `context` current, as soon as this thread is outside every call. In a forked child it
// never runs: it would call CUDA, and wait for threads that the child lacks. Its failure is logged.
void tear_down(CUcontext context, std::function<void()> task) noexcept;

// An object that is destroyed by tear_down.
template <class T, class... Arguments>
std::shared_ptr<T> make_on_device(CUcontext context, Arguments&&... arguments) {
  return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...),
                            [context](T* object) { tear_down(context, [object] { delete object; }); });
}

}  // namespace tensoracle::core
