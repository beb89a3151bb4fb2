// One capture at a time in the process, and no context destroyed during one.
//
// With TensorRT-RTX 1.6, two threads that capture enqueues of different engines at once crash the driver in
// cuStreamEndCapture, with no code of ours in between.
#pragma once

#include <mutex>

#include "abi/error.hpp"

namespace tensoracle::core {

// Take it after the engine's turn, so that its holder waits for nothing.
class CaptureLock {
 public:
  CaptureLock() : lock_(mutex_) { held_ = true; }
  ~CaptureLock() { held_ = false; }

  // For a call that foreign code, such as a signal handler, may make from inside a backend's callback.
  static void refuse_if_held() {
    if (!held_) return;
    throw Error(
        TENSORACLE_BAD_STATE,
        "this thread is in the middle of a call that captures a graph or destroys a context. A signal "
        "handler or a finaliser may only close executions.",
        "busy");
  }

 private:
  static inline std::mutex mutex_;
  static inline thread_local bool held_ = false;
  const std::lock_guard<std::mutex> lock_;
};

}  // namespace tensoracle::core
