#include "execution/pause.hpp"

#include <algorithm>

#include "abi/error.hpp"

namespace tensoracle::core {

std::shared_lock<std::shared_mutex> Callers::join(const std::shared_ptr<CallQueue>& queue) {
  std::shared_lock joining(joining_);
  const std::lock_guard lock(list_);
  const auto stale = [&](const std::weak_ptr<CallQueue>& known) {
    return known.expired() || (!known.owner_before(queue) && !queue.owner_before(known));
  };
  queues_.erase(std::remove_if(queues_.begin(), queues_.end(), stale), queues_.end());
  queues_.push_back(queue);
  return joining;
}

Callers::Pause::Pause(Callers& callers) : alone_(callers.joining_) {
  for (const std::weak_ptr<CallQueue>& known : callers.queues_) {
    const std::shared_ptr<CallQueue> queue = known.lock();
    if (!queue) continue;
    if (queue->holder == std::this_thread::get_id()) {
      throw Error(TENSORACLE_BAD_STATE,
                  "this thread is in the middle of a call to the engine, so a signal handler or a finaliser "
                  "cannot refit it. Do that on another thread.",
                  "busy");
    }
    queues_.insert(queue);
  }
  for (const std::shared_ptr<CallQueue>& queue : queues_) turns_.emplace_back(queue->mutex);
}

}  // namespace tensoracle::core
