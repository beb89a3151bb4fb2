// TensorRT-RTX's compiled kernels, kept beside the entry so that later processes need not compile them.
#pragma once

#include <atomic>
#include <set>

#include "execution/backend_calls.hpp"
#include "store/entry.hpp"

namespace tensoracle::core {

// Threads may share it. Use it with its device current.
class KernelStore {
 public:
  // Imports the saved kernels: the entry's own, or else those of another checkpoint of its network.
  KernelStore(BackendCalls& backend, const tensoracle_entry& entry, int device, size_t profiles);

  // Creating the first context compiles for seconds: too much to lose if the process is killed.
  void note_context();
  // A context has run at shapes with this hash. If they are new, it may have compiled kernels.
  void note_shapes(size_t hash);
  void note_change();

  // True once for each time that changes begin to wait for a save.
  bool take_reminder() { return reminder_.load(std::memory_order_relaxed) && reminder_.exchange(false); }
  void save_changes();
  void save();

  // Whether an earlier process had saved kernels for this very entry.
  bool began_with_own() const { return began_with_own_; }

 private:
  bool has_room(size_t size);
  std::string merged_with_saved(std::string content);

  BackendCalls& backend_;
  const tensoracle_entry& entry_;
  const int device_;
  const size_t allowance_;  // bytes beyond the usual limit
  std::atomic<bool> changed_{false}, reminder_{false}, full_{false};
  std::atomic<size_t> saved_size_{0};
  std::recursive_mutex saving_;
  std::mutex noting_;
  std::set<size_t> shapes_seen_;
  bool began_with_own_ = false;
};

}  // namespace tensoracle::core
