// A backend's callbacks for one engine, with failures as exceptions.
#pragma once

#include <mutex>
#include <string>

#include "abi/error.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::core {

class BackendCalls {
 public:
  explicit BackendCalls(const tensoracle_backend& callbacks) : table(callbacks) {}
  ~BackendCalls() {
    if (table.release) table.release(table.user);
  }

  bool compiles_kernels() const { return table.export_kernels != nullptr; }

  // TensorRT-RTX's contexts crash if several that share a kernel cache are called at once, so calls into them
  // and into the cache take turns. Their work on the GPU still overlaps, and a replay calls neither.
  std::unique_lock<std::recursive_mutex> turn() {
    return compiles_kernels() ? std::unique_lock(mutex_) : std::unique_lock<std::recursive_mutex>();
  }

  static void check(int result) {
    if (result != 0) fail(TENSORACLE_CALLBACK_FAILED, "a callback of the backend failed");
  }

  template <class Callback, class... Arguments>
  void call(Callback callback, Arguments... arguments) {
    const auto held = turn();
    check(callback(table.user, arguments...));
  }

  // What a callback delivers. It takes no turn.
  template <class Callback, class... Arguments>
  std::string bytes_of(Callback callback, Arguments... arguments) {
    return delivered_by(callback, table.user, arguments...);
  }

  // The same, with `user` among the arguments.
  template <class Callback, class... Arguments>
  static std::string delivered_by(Callback callback, Arguments... arguments) {
    struct Sink {
      std::string bytes;
      bool lost = false;
    } sink;
    const tensoracle_deliver deliver = [](void* into, const void* data, size_t size) {
      Sink& own = *static_cast<Sink*>(into);
      own.lost =
          guard(nullptr, [&] { own.bytes.assign(static_cast<const char*>(data), size); }) != TENSORACLE_OK;
    };
    check(callback(arguments..., deliver, &sink));
    if (sink.lost) throw std::bad_alloc();
    return std::move(sink.bytes);
  }

  const tensoracle_backend table;

 private:
  std::recursive_mutex mutex_;
};

}  // namespace tensoracle::core
