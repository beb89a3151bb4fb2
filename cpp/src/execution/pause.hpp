// The executions of one engine, so that all of them can be kept out of it for a while.
#pragma once

#include <set>
#include <shared_mutex>
#include <vector>

#include "execution/activations.hpp"

namespace tensoracle::core {

class Callers {
 public:
  // Waits for the calls in progress. While it lives, none begins and no execution is made.
  class Pause {
   public:
    explicit Pause(Callers& callers);

   private:
    std::unique_lock<std::shared_mutex> alone_;
    // By address, which is the order of locking: engines that share activation memory share a queue.
    std::set<std::shared_ptr<CallQueue>> queues_;
    std::vector<std::unique_lock<std::mutex>> turns_;
  };

  // Hold the result until the execution that uses `queue` is made.
  std::shared_lock<std::shared_mutex> join(const std::shared_ptr<CallQueue>& queue);

 private:
  std::shared_mutex joining_;
  std::mutex list_;
  std::vector<std::weak_ptr<CallQueue>> queues_;
};

}  // namespace tensoracle::core
