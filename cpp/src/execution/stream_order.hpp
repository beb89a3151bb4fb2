// Keeps calls that share memory in order, on whichever streams they come.
#pragma once

#include "cuda/resources.hpp"

namespace tensoracle::core {

class StreamOrder {
 public:
  CUstream own() const { return own_.get(); }

  // Makes `stream` wait for the last call. Call it before issuing work, and leave() after.
  void enter(CUstream stream) {
    unsigned long long id = 0;
    TENSORACLE_CUDA(cuStreamGetId, stream, &id);
    if (used_ && id != last_id_) TENSORACLE_CUDA(cuStreamWaitEvent, stream, last_call(), 0);
    used_ = true;
    recorded_ = false;
    last_ = stream;
    last_id_ = id;
  }

  // The caller may destroy a stream of theirs before the next call, so its event cannot be left for later.
  void leave() {
    if (last_ != own() && !is_default(last_)) last_call();
  }

  void wait_on_host() {
    if (used_) TENSORACLE_CUDA(cuEventSynchronize, last_call());
  }

  // The host has waited for everything.
  void settle() { used_ = false; }

  static bool is_default(CUstream stream) { return stream == nullptr || stream == CU_STREAM_LEGACY; }

 private:
  CUevent last_call() {
    if (!recorded_) TENSORACLE_CUDA(cuEventRecord, event_.get(), last_);
    recorded_ = true;
    return event_.get();
  }

  cuda::Stream own_ = cuda::make_stream();
  cuda::Event event_ = cuda::make_event();
  CUstream last_ = nullptr;
  unsigned long long last_id_ = 0;
  bool used_ = false, recorded_ = false;
};

}  // namespace tensoracle::core
