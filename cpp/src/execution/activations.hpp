// Activation memory, and the turns that the executions which use it take.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "execution/stream_order.hpp"
#include "execution/teardown.hpp"

namespace tensoracle::core {

// Calls hold the mutex, and their work on the GPU follows the order.
struct CallQueue {
  std::mutex mutex;
  std::atomic<std::thread::id> holder{};
  StreamOrder order;
};

// Copies share the memory. Create it with its device current.
struct Activations {
  Activations(int ordinal, uint64_t bytes)
      : device(ordinal),
        size(bytes),
        queue(make_on_device<CallQueue>(cuda::primary_context(device))),
        memory(make_on_device<cuda::Buffer>(cuda::primary_context(device), cuda::Buffer::Place::device)) {
    memory->reserve(size);
  }

  int device;
  uint64_t size;
  std::shared_ptr<CallQueue> queue;
  std::shared_ptr<cuda::Buffer> memory;
};

}  // namespace tensoracle::core
